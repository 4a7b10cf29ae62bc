// HCCL between two workers, kept apart from the model.
#pragma once

#include <string>

#include "hccl_api.h"

namespace ascend_kv::hccl {

// CANN's runtime and HCCL, loaded. Threads may share it.
struct Libraries {
  Libraries(const std::string& acl_name, const std::string& hccl_name) : acl(acl_name), hccl(hccl_name) {}

  acl::ContextApi acl;
  Api hccl;
};

// What a communicator may spend.
struct Limits {
  uint32_t buffer_mb;            // HCCL takes twice this on the device.
  int32_t wait_ms;               // We abort a transfer after this long.
  int32_t hccl_timeout_seconds;  // The device gives it up after this long, should we fail to.
};

// One end of a communicator of two, in which rank 0 sends and rank 1 receives.
//
// It has a context and a stream of its own, because a stream that fails takes its whole context with it. Each call
// leaves the thread in the context in which it found it, and one that fails closes the communicator.
//
// One thread at a time may call it, once that thread has set a device. Only `close` gives the resources back: the
// destructor may run after CANN has been finalised.
class Communicator {
 public:
  static constexpr uint32_t kSender = 0, kReceiver = 1;

  Communicator(const Libraries& libraries, int32_t device, uint32_t rank, Limits limits);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Begins to listen for the other end. One end calls this, and both pass the result to `join`.
  std::string make_root_info();

  // Waits for the other end, for up to HCCL_CONNECT_TIMEOUT. So does the first `move`, in which HCCL makes the link.
  void join(const std::string& root_info);

  // Sends or receives, by rank. Returns or throws only when the device no longer uses these bytes.
  void move(uintptr_t address, uint64_t length);

  void close();

 private:
  template <typename Call>
  void in_own_context(Call call);
  void enter_context();
  void stop_stream();
  void check(const char* call, Result result) const;

  const acl::ContextApi acl_;
  const Api hccl_;
  const int32_t device_;
  const uint32_t rank_;
  const Limits limits_;

  acl::Context context_ = nullptr;
  acl::Stream stream_ = nullptr;
  Comm comm_ = nullptr;
  bool in_flight_ = false, closed_ = false;
};

}  // namespace ascend_kv::hccl
