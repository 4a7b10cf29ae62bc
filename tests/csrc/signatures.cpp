// Compiles only if csrc/acl_api.h and csrc/hccl_api.h agree with the vendor's headers. When it is run, it compares the
// defaults of HCCL's config, which the vendor sets in an inline function.
#include <acl/acl.h>
#include <third_party/hccl/inc/hccl/hccl.h>

#include <cstring>
#include <type_traits>

#include "acl_api.h"
#include "hccl_api.h"

namespace acl = ascend_kv::acl;
namespace hccl = ascend_kv::hccl;

// Our type, spelt with the vendor's names.
template <typename T>
struct Vendor {
  using Type = T;
};
template <>
struct Vendor<acl::Kind> {
  using Type = aclrtMemcpyKind;
};
template <>
struct Vendor<acl::BatchAttributes*> {
  using Type = aclrtMemcpyBatchAttr*;
};
template <>
struct Vendor<hccl::Result> {
  using Type = HcclResult;
};
template <>
struct Vendor<hccl::DataType> {
  using Type = HcclDataType;
};
template <>
struct Vendor<hccl::RootInfo*> {
  using Type = HcclRootInfo*;
};
template <>
struct Vendor<const hccl::RootInfo*> {
  using Type = const HcclRootInfo*;
};
template <>
struct Vendor<const hccl::CommConfig*> {
  using Type = const HcclCommConfig*;
};
template <typename Result, typename... Arguments>
struct Vendor<Result (*)(Arguments...)> {
  using Type = typename Vendor<Result>::Type (*)(typename Vendor<Arguments>::Type...);
};

#define SAME_FUNCTION(Api, name) static_assert(std::is_same_v<Vendor<decltype(Api::name)>::Type, decltype(&name)>)
#define SAME_SIGNATURE(name) SAME_FUNCTION(acl::ContextApi, name)
SAME_SIGNATURE(aclGetRecentErrMsg);
SAME_SIGNATURE(aclrtMallocHost);
SAME_SIGNATURE(aclrtFreeHost);
SAME_SIGNATURE(aclrtCreateStream);
SAME_SIGNATURE(aclrtSynchronizeStream);
SAME_SIGNATURE(aclrtMemcpyAsync);
SAME_SIGNATURE(aclrtMemcpy2dAsync);
SAME_SIGNATURE(aclrtMemcpyBatchAsync);
SAME_SIGNATURE(aclrtHostRegisterV2);
SAME_SIGNATURE(aclrtHostUnregister);
static_assert(sizeof(acl::Api) == 10 * sizeof(void*), "a function of Api is not checked above");
SAME_SIGNATURE(aclrtCreateContext);
SAME_SIGNATURE(aclrtDestroyContext);
SAME_SIGNATURE(aclrtGetCurrentContext);
SAME_SIGNATURE(aclrtSetCurrentContext);
SAME_SIGNATURE(aclrtSetStreamFailureMode);
SAME_SIGNATURE(aclrtSynchronizeStreamWithTimeout);
SAME_SIGNATURE(aclrtStreamAbort);
static_assert(sizeof(acl::ContextApi) == sizeof(acl::Api) + 7 * sizeof(void*), "a function is not checked above");

#define SAME_VALUE(ours, theirs) static_assert(static_cast<long>(acl::ours) == static_cast<long>(theirs))
SAME_VALUE(kSuccess, ACL_SUCCESS);
SAME_VALUE(kInvalidParam, ACL_ERROR_INVALID_PARAM);
SAME_VALUE(kRuntimeInvalidParam, ACL_ERROR_RT_PARAM_INVALID);
SAME_VALUE(kApiUnsupported, ACL_ERROR_API_NOT_SUPPORT);
SAME_VALUE(kFeatureUnsupported, ACL_ERROR_FEATURE_UNSUPPORTED);
SAME_VALUE(kRuntimeFeatureUnsupported, ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
SAME_VALUE(kStreamSyncTimeout, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
SAME_VALUE(kStopOnFailure, ACL_STOP_ON_FAILURE);
SAME_VALUE(kRegisterPinned, ACL_HOST_REG_PINNED);
SAME_VALUE(kHostToDevice, ACL_MEMCPY_HOST_TO_DEVICE);
SAME_VALUE(kDeviceToHost, ACL_MEMCPY_DEVICE_TO_HOST);
SAME_VALUE(kDeviceToDevice, ACL_MEMCPY_DEVICE_TO_DEVICE);
SAME_VALUE(kHost, ACL_MEM_LOCATION_TYPE_HOST);
SAME_VALUE(kDevice, ACL_MEM_LOCATION_TYPE_DEVICE);

static_assert(sizeof(acl::Kind) == sizeof(aclrtMemcpyKind));
static_assert(sizeof(acl::Location) == sizeof(aclrtMemLocation));
static_assert(offsetof(acl::Location, type) == offsetof(aclrtMemLocation, type));
static_assert(sizeof(acl::BatchAttributes) == sizeof(aclrtMemcpyBatchAttr));
static_assert(offsetof(acl::BatchAttributes, target) == offsetof(aclrtMemcpyBatchAttr, dstLoc));
static_assert(offsetof(acl::BatchAttributes, source) == offsetof(aclrtMemcpyBatchAttr, srcLoc));

SAME_FUNCTION(hccl::Api, HcclGetRootInfo);
SAME_FUNCTION(hccl::Api, HcclCommInitRootInfoConfig);
SAME_FUNCTION(hccl::Api, HcclSend);
SAME_FUNCTION(hccl::Api, HcclRecv);
SAME_FUNCTION(hccl::Api, HcclCommDestroy);
static_assert(sizeof(hccl::Api) == 5 * sizeof(void*), "a function of HCCL's Api is not checked above");

static_assert(+hccl::kSuccess == +HCCL_SUCCESS && sizeof(hccl::Result) == sizeof(HcclResult));
static_assert(+hccl::kUint8 == +HCCL_DATA_TYPE_UINT8 && sizeof(hccl::DataType) == sizeof(HcclDataType));
static_assert(sizeof(hccl::RootInfo) == sizeof(HcclRootInfo));
static_assert(sizeof(hccl::CommConfig) == sizeof(HcclCommConfig));

#define SAME_FIELD(ours, theirs)                                                                     \
  static_assert(offsetof(hccl::CommConfig, ours) == offsetof(HcclCommConfig, theirs));               \
  static_assert(std::is_same_v<decltype(hccl::CommConfig::ours), decltype(HcclCommConfig::theirs)>); \
  if (std::memcmp(&our_config.ours, &their_config.theirs, sizeof our_config.ours)) return __LINE__

// The exit code is the line that found a difference.
int main() {
  const hccl::CommConfig our_config;
  HcclCommConfig their_config{};
  HcclCommConfigInit(&their_config);
  if (std::memcmp(&our_config, their_config.reserved, sizeof their_config.reserved)) return __LINE__;
  SAME_FIELD(buffer_mb, hcclBufferSize);
  SAME_FIELD(deterministic, hcclDeterministic);
  SAME_FIELD(name, hcclCommName);
  SAME_FIELD(user_info, hcclUdi);
  SAME_FIELD(expansion_mode, hcclOpExpansionMode);
  SAME_FIELD(traffic_class, hcclRdmaTrafficClass);
  SAME_FIELD(service_level, hcclRdmaServiceLevel);
  SAME_FIELD(world_rank, hcclWorldRankID);
  SAME_FIELD(job, hcclJobID);
  SAME_FIELD(graph_zero_copy, aclGraphZeroCopyEnable);
  SAME_FIELD(timeout_seconds, hcclExecTimeOut);
  SAME_FIELD(algorithm, hcclAlgo);
  SAME_FIELD(retry_levels, hcclRetryEnable);
  SAME_FIELD(retry_settings, hcclRetryParams);
  SAME_FIELD(buffer_name, hcclBufferName);
  SAME_FIELD(qos, hcclQos);
  SAME_FIELD(symmetric_window_gb, hcclSymWinMaxMemSizePerRank);
}
