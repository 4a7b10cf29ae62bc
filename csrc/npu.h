// Copies to, from and within one NPU, and pinned host memory.
#pragma once

#include <atomic>
#include <mutex>

#include "acl_api.h"
#include "plan.h"

namespace ascend_kv {

// One NPU. Any number of threads may use it at once, but each must have made the device current.
class Npu {
 public:
  Npu(uint32_t index, const std::string& library);

  int64_t allocate_host(size_t size) const;
  void free_host(int64_t address) const;
  void pin_host(int64_t address, size_t size) const;
  void unpin_host(int64_t address) const;

  // Runs those entries of checked plans that touch the device. Nothing is in flight when it returns or throws.
  void copy(const std::vector<Plan>& plans, const Regions& regions);

  // False if CANN lacks the call, or once it has refused it.
  bool has_batches() const { return has_batches_; }
  bool has_2d_copies() const { return has_2d_copies_; }

 private:
  struct Rows;
  struct Batch;
  static std::vector<Rows> rows_of(const Plan& plan, acl::Kind kind, const Regions& regions);
  void enqueue(const std::vector<Plan>& plans, const Regions& regions, Batch& batch, acl::Stream stream);
  bool enqueue_2d(const Rows& rows, acl::Kind kind, acl::Stream stream);
  void enqueue(Batch& batch, acl::Stream stream);
  acl::Stream take_stream();
  acl::Code finish(acl::Stream stream);

  const acl::Api api_;
  const uint32_t index_;
  std::atomic<bool> has_batches_, has_2d_copies_;

  // Each call has a stream to itself, so it waits for no other call and hears of its own errors only.
  // Streams last as long as the process: at exit CANN may already be finalised.
  std::mutex mutex_;
  std::vector<acl::Stream> idle_streams_;
};

}  // namespace ascend_kv
