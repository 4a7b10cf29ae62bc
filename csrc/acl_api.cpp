#include "acl_api.h"

#include <dlfcn.h>

namespace ascend_kv::acl {

Api::Api(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW);  // Never closed: the runtime has threads of its own.
  if (!handle) throw Error("cannot load CANN's runtime; source its set_env.sh (" + std::string(dlerror()) + ")");

#define LOAD(name) (name = reinterpret_cast<decltype(name)>(dlsym(handle, #name)))
#define REQUIRE(name) \
  if (!LOAD(name)) throw Error(library + " lacks " #name)
  REQUIRE(aclGetRecentErrMsg);
  REQUIRE(aclrtMallocHost);
  REQUIRE(aclrtFreeHost);
  REQUIRE(aclrtCreateStream);
  REQUIRE(aclrtSynchronizeStream);
  REQUIRE(aclrtMemcpyAsync);
  LOAD(aclrtMemcpy2dAsync);
  LOAD(aclrtMemcpyBatchAsync);
#undef REQUIRE
#undef LOAD
}

void Api::check(const char* call, Code code) const {
  if (code == kSuccess) return;
  const char* detail = aclGetRecentErrMsg();
  throw Error(std::string(call) + " failed with ACL error " + std::to_string(code) +
              (detail && *detail ? std::string(": ") + detail : ""));
}

}  // namespace ascend_kv::acl
