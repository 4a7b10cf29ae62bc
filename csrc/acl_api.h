// The part of libascendcl that we call. It is declared here and loaded at run time, so that one build works with and
// without CANN. tests/ascend/signatures.cpp holds these declarations against the vendor's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace ascend_kv::acl {

using Code = int;
using Stream = void*;

constexpr Code kSuccess = 0;
constexpr Code kInvalidParam = 100000, kRuntimeInvalidParam = 107000;
constexpr Code kApiUnsupported = 200001, kFeatureUnsupported = 200006, kRuntimeFeatureUnsupported = 207000;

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

// A failed ACL call. Python sees it as `AclError`.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The functions of libascendcl, looked up by name.
struct Api {
  explicit Api(const std::string& library);

  // Throws an Error that names the call and the code, unless the code is kSuccess.
  void check(const char* call, Code code) const;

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
};

}  // namespace ascend_kv::acl
