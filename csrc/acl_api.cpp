#include "acl_api.h"

#include <dlfcn.h>

namespace ascend_kv::acl {

// Never closed: CANN's libraries have threads of their own.
Library::Library(const std::string& name) : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW)) {
  if (!handle_) throw Error("cannot load a library of CANN's; source its set_env.sh (" + std::string(dlerror()) + ")");
}

void* Library::find(const char* function, bool required) const {
  void* address = dlsym(handle_, function);
  if (!address && required) throw Error(name_ + " lacks " + function);
  return address;
}

#define LOAD(function) library.load(function, #function, /*required=*/false)
#define REQUIRE(function) library.load(function, #function)

Api::Api(const std::string& name) {
  const Library library(name);
  REQUIRE(aclGetRecentErrMsg);
  REQUIRE(aclrtMallocHost);
  REQUIRE(aclrtFreeHost);
  REQUIRE(aclrtCreateStream);
  REQUIRE(aclrtSynchronizeStream);
  REQUIRE(aclrtMemcpyAsync);
  LOAD(aclrtMemcpy2dAsync);
  LOAD(aclrtMemcpyBatchAsync);
  LOAD(aclrtHostRegisterV2);
  LOAD(aclrtHostUnregister);
}

ContextApi::ContextApi(const std::string& name) : Api(name) {
  const Library library(name);
  REQUIRE(aclrtCreateContext);
  REQUIRE(aclrtDestroyContext);
  REQUIRE(aclrtGetCurrentContext);
  REQUIRE(aclrtSetCurrentContext);
  REQUIRE(aclrtSetStreamFailureMode);
  REQUIRE(aclrtSynchronizeStreamWithTimeout);
  REQUIRE(aclrtStreamAbort);
}

void Api::check(const char* call, Code code, const char* library) const {
  if (code == kSuccess) return;
  const char* detail = aclGetRecentErrMsg();
  throw Error(std::string(call) + " failed with " + library + " error " + std::to_string(code) +
              (detail && *detail ? std::string(": ") + detail : ""));
}

}  // namespace ascend_kv::acl
