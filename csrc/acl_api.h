// The part of libascendcl that we call. It is declared here and loaded at run time, so that one build works with and
// without CANN. tests/csrc/signatures.cpp holds these declarations against the vendor's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace ascend_kv::acl {

using Code = int;
using Context = void*;
using Stream = void*;

constexpr Code kSuccess = 0;
constexpr Code kInvalidParam = 100000, kRuntimeInvalidParam = 107000;
constexpr Code kApiUnsupported = 200001, kFeatureUnsupported = 200006, kRuntimeFeatureUnsupported = 207000;
constexpr Code kStreamSyncTimeout = 507046;
constexpr uint64_t kStopOnFailure = 1;
constexpr uint32_t kRegisterPinned = 0x10000000;

enum Kind : uint32_t { kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3 };
enum Place : uint32_t { kHost = 0, kDevice = 1 };

// ACL's description of where memory lies: on the host or on a device.
struct Location {
  uint32_t id;
  Place type;
};

// ACL's description of the two ends of a batched copy.
struct BatchAttributes {
  Location target, source;
  uint8_t reserved[16];
};

// A failed call into CANN. Python sees it as `AclError`, or from the module for HCCL as `HcclError`.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A shared library of CANN's, in which functions are looked up by name.
class Library {
 public:
  explicit Library(const std::string& name);

  // A function that the library lacks is an Error if it is required, and otherwise null.
  template <typename Function>
  void load(Function*& function, const char* name, bool required = true) const {
    function = reinterpret_cast<Function*>(find(name, required));
  }

 private:
  void* find(const char* function, bool required) const;

  std::string name_;
  void* handle_;
};

// The functions of libascendcl that copies need.
struct Api {
  explicit Api(const std::string& name);

  // Throws an Error that names the call and the code, unless the code is kSuccess.
  void check(const char* call, Code code, const char* library = "ACL") const;

  const char* (*aclGetRecentErrMsg)();
  Code (*aclrtMallocHost)(void** address, size_t size);
  Code (*aclrtFreeHost)(void* address);
  Code (*aclrtCreateStream)(Stream* stream);
  Code (*aclrtSynchronizeStream)(Stream stream);
  Code (*aclrtMemcpyAsync)(void* target, size_t room, const void* source, size_t length, Kind kind, Stream stream);

  // Null where CANN lacks them.
  Code (*aclrtMemcpy2dAsync)(void* target, size_t target_pitch, const void* source, size_t source_pitch, size_t width,
                             size_t height, Kind kind, Stream stream);
  Code (*aclrtMemcpyBatchAsync)(void** targets, size_t* rooms, void** sources, size_t* lengths, size_t count,
                                BatchAttributes* attributes, size_t* attribute_starts, size_t attribute_count,
                                size_t* failed_index, Stream stream);
  Code (*aclrtHostRegisterV2)(void* address, uint64_t size, uint32_t flags);
  Code (*aclrtHostUnregister)(void* address);
};

// Those, and the functions that keep work in a context of its own and stop it.
struct ContextApi : Api {
  explicit ContextApi(const std::string& name);

  Code (*aclrtCreateContext)(Context* context, int32_t device);  // Also makes it the thread's.
  Code (*aclrtDestroyContext)(Context context);
  Code (*aclrtGetCurrentContext)(Context* context);
  Code (*aclrtSetCurrentContext)(Context context);
  Code (*aclrtSetStreamFailureMode)(Stream stream, uint64_t mode);
  Code (*aclrtSynchronizeStreamWithTimeout)(Stream stream, int32_t milliseconds);
  Code (*aclrtStreamAbort)(Stream stream);
};

}  // namespace ascend_kv::acl
