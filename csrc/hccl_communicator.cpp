#include "hccl_communicator.h"

#include <cstring>

namespace ascend_kv::hccl {
namespace {

// Puts the thread back into the context that it had, if it had one.
class ContextRestorer {
 public:
  explicit ContextRestorer(const acl::ContextApi& acl) : acl_(acl), found_(acl.aclrtGetCurrentContext(&previous_)) {}
  ~ContextRestorer() {
    if (found_ == acl::kSuccess) acl_.aclrtSetCurrentContext(previous_);
  }

  void require_context() const { acl_.check("aclrtGetCurrentContext", found_); }

 private:
  const acl::ContextApi& acl_;
  acl::Context previous_ = nullptr;
  const acl::Code found_;
};

}  // namespace

Communicator::Communicator(const Libraries& libraries, int32_t device, uint32_t rank, Limits limits)
    : acl_(libraries.acl), hccl_(libraries.hccl), device_(device), rank_(rank), limits_(limits) {
  if (rank != kSender && rank != kReceiver) throw std::invalid_argument("the rank must be 0 or 1");
  // To CANN, less means no limit.
  if (limits.wait_ms < 1 || limits.hccl_timeout_seconds < 1) throw std::invalid_argument("a timeout must be positive");
}

template <typename Call>
void Communicator::in_own_context(Call call) {
  if (closed_) throw acl::Error("the communicator is closed");
  try {
    const ContextRestorer restorer(acl_);
    restorer.require_context();
    enter_context();
    call();
  } catch (...) {
    close();
    throw;
  }
}

void Communicator::enter_context() {
  if (context_) return acl_.check("aclrtSetCurrentContext", acl_.aclrtSetCurrentContext(context_));
  acl_.check("aclrtCreateContext", acl_.aclrtCreateContext(&context_, device_));
  acl_.check("aclrtCreateStream", acl_.aclrtCreateStream(&stream_));
  // By default a stream goes on after a wait has timed out, and would pass on bytes that never arrived.
  acl_.check("aclrtSetStreamFailureMode", acl_.aclrtSetStreamFailureMode(stream_, acl::kStopOnFailure));
}

std::string Communicator::make_root_info() {
  RootInfo root{};
  in_own_context([&] { check("HcclGetRootInfo", hccl_.HcclGetRootInfo(&root)); });
  return {root.bytes, sizeof root.bytes};
}

void Communicator::join(const std::string& root_info) {
  in_own_context([&] {
    RootInfo root;
    if (comm_) throw acl::Error("the communicator has been joined already");
    if (root_info.size() != sizeof root.bytes)
      throw acl::Error("HCCL's root info cannot have " + std::to_string(root_info.size()) + " bytes");
    std::memcpy(root.bytes, root_info.data(), sizeof root.bytes);
    CommConfig config;
    config.buffer_mb = limits_.buffer_mb;
    config.timeout_seconds = limits_.hccl_timeout_seconds;
    Comm comm = nullptr;  // A set-up that fails late destroys the communicator, but leaves its handle here.
    check("HcclCommInitRootInfoConfig", hccl_.HcclCommInitRootInfoConfig(2, &root, rank_, &config, &comm));
    comm_ = comm;
  });
}

void Communicator::move(uintptr_t address, uint64_t length) {
  in_own_context([&] {
    if (!comm_) throw acl::Error("the communicator has not been joined");
    void* bytes = reinterpret_cast<void*>(address);
    in_flight_ = true;  // A call that fails may have queued some of its tasks.
    if (rank_ == kSender)
      check("HcclSend", hccl_.HcclSend(bytes, length, kUint8, kReceiver, comm_, stream_));
    else
      check("HcclRecv", hccl_.HcclRecv(bytes, length, kUint8, kSender, comm_, stream_));
    const acl::Code code = acl_.aclrtSynchronizeStreamWithTimeout(stream_, limits_.wait_ms);
    if (code == acl::kStreamSyncTimeout)
      throw acl::Error("HCCL did not finish within " + std::to_string(limits_.wait_ms) + " ms");
    acl_.check("aclrtSynchronizeStreamWithTimeout", code);
    in_flight_ = false;
  });
}

// Failures are ignored from here on: each step is still worth trying, and the first error is the one to report.
void Communicator::close() {
  closed_ = true;
  if (!context_) return;
  const ContextRestorer restorer(acl_);
  acl_.aclrtSetCurrentContext(context_);
  if (in_flight_) stop_stream();
  if (comm_) hccl_.HcclCommDestroy(comm_);
  acl_.aclrtDestroyContext(context_);  // Destroys the stream too.
  context_ = stream_ = comm_ = nullptr;
}

// A wait that times out cancels nothing. If the abort fails too, the tasks run until HCCL's own timeout stops them.
void Communicator::stop_stream() {
  while (acl_.aclrtStreamAbort(stream_) != acl::kSuccess)
    if (acl_.aclrtSynchronizeStreamWithTimeout(stream_, limits_.wait_ms) != acl::kStreamSyncTimeout) return;
}

void Communicator::check(const char* call, Result result) const {
  acl_.check(call, static_cast<acl::Code>(result), "HCCL");
}

}  // namespace ascend_kv::hccl
