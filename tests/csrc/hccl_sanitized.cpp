// Takes communicators through transfers, silent peers and failing calls, for a run under the sanitizers.
#include <acl/acl.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <numeric>
#include <vector>

#include "hccl_communicator.h"
#include "libascendcl.h"

using namespace ascend_kv;

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)

namespace {

using Bytes = std::vector<uint8_t>;

// Returns whether all `count` transfers succeeded.
bool run_end(hccl::Communicator& end, int32_t device, const std::string& root_info, Bytes& bytes, int count) {
  aclrtSetDevice(device);
  try {
    end.join(root_info);
    while (count--) end.move(reinterpret_cast<uintptr_t>(bytes.data()), bytes.size());
  } catch (const acl::Error&) {
    bytes = Bytes();  // Freed at once, so that a late byte is caught.
    return false;
  }
  return true;
}

bool run_pair(const hccl::Libraries& libraries, hccl::Limits limits, int sends, int receives) {
  hccl::Communicator sender(libraries, 0, 0, limits), receiver(libraries, 1, 1, limits);
  Bytes source(3 << 20), target(source.size());
  std::iota(source.begin(), source.end(), 0);
  const std::string root_info = sender.make_root_info();
  auto sent = std::async(std::launch::async, [&] { return run_end(sender, 0, root_info, source, sends); });
  const bool succeeded = run_end(receiver, 1, root_info, target, receives) & sent.get();
  sender.close();
  receiver.close();
  EXPECT(!succeeded || source == target);
  EXPECT(standInContexts() == 0);
  return succeeded;
}

}  // namespace

int main() {
  const hccl::Libraries libraries("libascendcl.so", "libhccl.so");
  aclrtSetDevice(0);
  EXPECT(run_pair(libraries, {16, 60000, 62}, 5, 5));
  EXPECT(!run_pair(libraries, {16, 500, 60}, 1, 2));
  EXPECT(!run_pair(libraries, {16, 500, 60}, 2, 1));
  EXPECT(!run_pair(libraries, {16, 60000, 1}, 1, 2));
  for (const char* call : {"HcclSend", "HcclRecv", "aclrtSynchronizeStreamWithTimeout"}) {
    standInFail(call, 1, ACL_ERROR_RT_INTERNAL_ERROR);
    EXPECT(!run_pair(libraries, {16, 500, 60}, 3, 3));
  }
  EXPECT(!*standInViolations());
}
