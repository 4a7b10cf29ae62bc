// Compiles only if csrc/acl_api.h agrees with the vendor's headers.
#include <acl/acl.h>

#include <type_traits>

#include "acl_api.h"

namespace acl = ascend_kv::acl;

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
template <typename Result, typename... Arguments>
struct Vendor<Result (*)(Arguments...)> {
  using Type = Result (*)(typename Vendor<Arguments>::Type...);
};

#define SAME_SIGNATURE(name) static_assert(std::is_same_v<Vendor<decltype(acl::Api::name)>::Type, decltype(&name)>)
SAME_SIGNATURE(aclGetRecentErrMsg);
SAME_SIGNATURE(aclrtMallocHost);
SAME_SIGNATURE(aclrtFreeHost);
SAME_SIGNATURE(aclrtCreateStream);
SAME_SIGNATURE(aclrtSynchronizeStream);
SAME_SIGNATURE(aclrtMemcpyAsync);
SAME_SIGNATURE(aclrtMemcpy2dAsync);
SAME_SIGNATURE(aclrtMemcpyBatchAsync);
static_assert(sizeof(acl::Api) == 8 * sizeof(void*), "a function of Api is not checked above");

#define SAME_VALUE(ours, theirs) static_assert(static_cast<long>(acl::ours) == static_cast<long>(theirs))
SAME_VALUE(kSuccess, ACL_SUCCESS);
SAME_VALUE(kInvalidParam, ACL_ERROR_INVALID_PARAM);
SAME_VALUE(kRuntimeInvalidParam, ACL_ERROR_RT_PARAM_INVALID);
SAME_VALUE(kApiUnsupported, ACL_ERROR_API_NOT_SUPPORT);
SAME_VALUE(kFeatureUnsupported, ACL_ERROR_FEATURE_UNSUPPORTED);
SAME_VALUE(kRuntimeFeatureUnsupported, ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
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
