// The part of libhccl that we call. Like ACL, it is declared here and loaded at run time, and
// tests/csrc/signatures.cpp holds these declarations against the vendor's headers.
#pragma once

#include "acl_api.h"

namespace ascend_kv::hccl {

using Comm = void*;

enum Result : uint32_t { kSuccess = 0 };
enum DataType : uint32_t { kUint8 = 7 };

// Tells the ranks of a new communicator where to meet. Only HCCL reads it.
struct RootInfo {
  char bytes[4108];
};

// HcclCommConfig in its version 10, with the values of the inline HcclCommConfigInit.
//
// Releases only append fields. HCCL copies no more than `size` bytes and reads only the fields of `version`, so this
// one layout serves older and newer releases.
struct CommConfig {
  static constexpr uint32_t kUnset = 0xffffffff;  // HCCL then follows its environment variable.

  size_t size = sizeof(CommConfig);
  uint32_t magic = 0xf0f0f0f0, version = 10;
  uint64_t reserved = 0;

  uint32_t buffer_mb = kUnset, deterministic = kUnset;
  char name[128] = {}, user_info[128] = {};
  uint32_t expansion_mode = 0, traffic_class = kUnset, service_level = kUnset, world_rank = 0;
  uint64_t job = 0;
  uint8_t graph_zero_copy = 0;
  int32_t timeout_seconds = -1;
  char algorithm[1600] = {}, retry_levels[50] = {}, retry_settings[128] = {}, buffer_name[128] = {};
  uint32_t qos = kUnset;
  uint64_t symmetric_window_gb = 16;
};

// The functions of libhccl, looked up by name.
struct Api {
  explicit Api(const std::string& name) {
    const acl::Library library(name);
    library.load(HcclGetRootInfo, "HcclGetRootInfo");
    library.load(HcclCommInitRootInfoConfig, "HcclCommInitRootInfoConfig");
    library.load(HcclSend, "HcclSend");
    library.load(HcclRecv, "HcclRecv");
    library.load(HcclCommDestroy, "HcclCommDestroy");
  }

  Result (*HcclGetRootInfo)(RootInfo* root);
  Result (*HcclCommInitRootInfoConfig)(uint32_t ranks, const RootInfo* root, uint32_t rank, const CommConfig* config,
                                       Comm* comm);
  Result (*HcclSend)(void* source, uint64_t count, DataType type, uint32_t peer, Comm comm, acl::Stream stream);
  Result (*HcclRecv)(void* target, uint64_t count, DataType type, uint32_t peer, Comm comm, acl::Stream stream);
  Result (*HcclCommDestroy)(Comm comm);
};

}  // namespace ascend_kv::hccl
