// A stand-in for HCCL, compiled against the vendor's headers. It has communicators of two, whose sends and receives
// move real bytes over loopback, as tasks on the stand-in runtime's streams.
//
// As on a device, nothing notices that a peer has died: a call or a task waits until its timeout.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <third_party/hccl/inc/hccl/hccl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>

#include "libascendcl.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kDefaultTimeoutSeconds = 1836, kDefaultConnectSeconds = 120;
constexpr uint32_t kFirstVersionWithTimeout = 8;
constexpr uint64_t kRootMagic = 0x746f6f726c636368;

// What this stand-in keeps in a root info.
struct Root {
  uint64_t magic, id;
  sockaddr_in address;
};

// The start of a HcclCommConfig.
struct ConfigHeader {
  size_t size;
  uint32_t magic, version;
};

// What the two ends of a communicator must agree on.
struct Greeting {
  uint64_t root_id;
  uint32_t rank, buffer_mb;
};

// One end of a communicator.
struct End {
  int socket;
  uint32_t rank;
  int timeout_seconds;
  aclrtContext context;
  aclrtStream stream = nullptr;  // That of its last operation.
};

// What the process's threads share.
struct State {
  std::mutex mutex;
  std::map<uint64_t, int> listeners;  // By the id of a root info that was made here and not yet used.
  std::set<End*> ends;
  std::set<int32_t> devices_setting_up;
};

State& state = *new State;  // Outlives the threads that use it.
const std::atomic<bool> never{false};

HcclResult violation(const char* call, const char* rule) {
  standInViolate((std::string(call) + ": " + rule).c_str());
  return HCCL_E_PARA;
}

#define REQUIRE(condition, rule) \
  if (!(condition)) return violation(call, rule)
#define ENTER(name)                              \
  const char* call = name;                       \
  if (standInEnter(call)) return HCCL_E_RUNTIME; \
  REQUIRE(!standInIsModelsContext(), "a failure here would fail the model's context")

aclrtContext current_context() {
  aclrtContext context = nullptr;
  aclrtGetCurrentContext(&context);
  return context;
}

// A wait that ends at a deadline, or when its stream is aborted.
class Wait {
 public:
  explicit Wait(int seconds, const std::atomic<bool>& aborted = never)
      : deadline_(Clock::now() + std::chrono::seconds(seconds)), aborted_(aborted) {}

  bool until_ready(int socket, short event) const {
    for (pollfd entry{socket, event, 0}; !aborted_ && Clock::now() < deadline_;)
      if (poll(&entry, 1, 10) > 0) return true;
    return false;
  }

  bool in_vain() const { return until_ready(-1, 0); }

  bool send(int socket, const void* bytes, size_t length) const {
    return repeat(socket, POLLOUT, length, [&](size_t done) {
      return ::send(socket, static_cast<const char*>(bytes) + done, length - done, MSG_DONTWAIT | MSG_NOSIGNAL);
    });
  }

  bool receive(int socket, void* bytes, size_t length) const {
    return repeat(socket, POLLIN, length, [&](size_t done) {
      return recv(socket, static_cast<char*>(bytes) + done, length - done, MSG_DONTWAIT);
    });
  }

  template <typename T>
  bool exchange(int socket, const T& ours, T& theirs) const {
    return send(socket, &ours, sizeof ours) && receive(socket, &theirs, sizeof theirs);
  }

 private:
  template <typename Step>
  bool repeat(int socket, short event, size_t length, Step step) const {
    for (size_t done = 0; done < length;) {
      if (!until_ready(socket, event)) return false;
      const ssize_t moved = step(done);
      if (moved > 0)
        done += static_cast<size_t>(moved);
      else if (moved == 0 || (errno != EAGAIN && errno != EINTR))
        return in_vain();
    }
    return true;
  }

  Clock::time_point deadline_;
  const std::atomic<bool>& aborted_;
};

// The time in which this thread's device sets up a communicator or its link.
class SetUp {
 public:
  SetUp() {
    aclrtGetDevice(&device_);
    const std::lock_guard lock(state.mutex);
    if (!state.devices_setting_up.insert(device_).second) standInViolate("two communicators are set up on one device");
  }
  ~SetUp() {
    const std::lock_guard lock(state.mutex);
    state.devices_setting_up.erase(device_);
  }

  const Wait wait{connect_seconds()};

 private:
  // HCCL refuses less than the default, which would make tests slow.
  static int connect_seconds() {
    const char* value = std::getenv("HCCL_CONNECT_TIMEOUT");
    return value ? std::atoi(value) : kDefaultConnectSeconds;
  }

  int32_t device_ = -1;
};

// Rank 0 accepts and rank 1 connects. Returns the socket, or -1.
int meet(const Root& root, uint32_t rank, const Wait& wait) {
  if (rank == 1) {
    const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(connection, reinterpret_cast<const sockaddr*>(&root.address), sizeof root.address) == 0)
      return connection;
    close(connection);
    wait.in_vain();
    return -1;
  }
  std::unique_lock lock(state.mutex);
  const auto listener = state.listeners.extract(root.id);
  lock.unlock();
  if (!listener) return standInViolate("rank 0 did not make this root info, or has used it already"), -1;
  const bool called = wait.until_ready(listener.mapped(), POLLIN);
  const int connection = called ? accept4(listener.mapped(), nullptr, nullptr, SOCK_CLOEXEC) : -1;
  close(listener.mapped());
  return connection;
}

End* find(HcclComm comm) {
  const std::lock_guard lock(state.mutex);
  return state.ends.count(static_cast<End*>(comm)) ? static_cast<End*>(comm) : nullptr;
}

// The device's part. It begins when both ends have reached it, and a send ends when its bytes have arrived.
int transfer(const End& end, bool sends, void* bytes, uint64_t count, const std::atomic<bool>& aborted) {
  const Wait wait(end.timeout_seconds, aborted);
  const int64_t ours = sends ? static_cast<int64_t>(count) : -static_cast<int64_t>(count);
  int64_t theirs;
  if (!wait.exchange(end.socket, ours, theirs)) return ACL_ERROR_RT_FFTS_PLUS_TIMEOUT;
  if (theirs != -ours) return standInViolate("a send and a receive do not match"), ACL_ERROR_RT_PARAM_INVALID;
  char arrived = 1;
  const bool moved = sends ? wait.send(end.socket, bytes, count) && wait.receive(end.socket, &arrived, 1)
                           : wait.receive(end.socket, bytes, count) && wait.send(end.socket, &arrived, 1);
  return moved ? ACL_SUCCESS : ACL_ERROR_RT_FFTS_PLUS_TIMEOUT;
}

HcclResult enqueue(bool sends, void* bytes, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                   aclrtStream stream) {
  ENTER(sends ? "HcclSend" : "HcclRecv");
  End* end = find(comm);
  REQUIRE(end && end->context == current_context(), "no such communicator in this context");
  REQUIRE(bytes && count > 0 && type == HCCL_DATA_TYPE_UINT8 && peer == 1 - end->rank, "bad arguments");
  if (!end->stream) {  // The first operation makes the link, and blocks the host until the peer's first one.
    char ours = 1, theirs;
    if (!SetUp().wait.exchange(end->socket, ours, theirs)) return HCCL_E_TIMEOUT;
  }
  end->stream = stream;
  const auto task = [=, end = *end](const std::atomic<bool>& aborted) {
    return transfer(end, sends, bytes, count, aborted);
  };
  return standInLaunch(stream, task) == ACL_SUCCESS ? HCCL_SUCCESS : HCCL_E_RUNTIME;
}

}  // namespace

HcclResult HcclGetRootInfo(HcclRootInfo* info) {
  ENTER(__func__);
  Root root{kRootMagic, std::random_device()(), {}};
  root.address.sin_family = AF_INET;
  root.address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&root.address);
  socklen_t size = sizeof root.address;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(listener, address, size) || listen(listener, 1) || getsockname(listener, address, &size))
    return close(listener), HCCL_E_SYSCALL;
  // At the very end, so that a root info which is cut short does not work.
  std::memcpy(std::end(info->internal) - sizeof root, &root, sizeof root);
  const std::lock_guard lock(state.mutex);
  state.listeners[root.id] = listener;
  return HCCL_SUCCESS;
}

HcclResult HcclCommInitRootInfoConfig(uint32_t ranks, const HcclRootInfo* info, uint32_t rank,
                                      const HcclCommConfig* given, HcclComm* comm) {
  ENTER(__func__);
  REQUIRE(ranks == 2 && rank < 2 && info && given && comm, "bad arguments");
  ConfigHeader header;
  std::memcpy(&header, given, sizeof header);
  REQUIRE(header.magic == HCCL_COMM_CONFIG_MAGIC_WORD, "the config was not initialised");
  HcclCommConfig config;
  HcclCommConfigInit(&config);
  std::memcpy(&config, given, std::min(header.size, sizeof config));
  REQUIRE(config.hcclBufferSize >= 1, "the buffer must have at least 1 MB");
  REQUIRE(config.hcclExecTimeOut != 0, "a timeout of 0 never ends");
  const bool has_timeout = header.version >= kFirstVersionWithTimeout && config.hcclExecTimeOut > 0;

  Root root;
  std::memcpy(&root, std::end(info->internal) - sizeof root, sizeof root);
  if (root.magic != kRootMagic || root.address.sin_addr.s_addr != htonl(INADDR_LOOPBACK)) return HCCL_E_PARA;
  const SetUp set_up;
  const int connection = meet(root, rank, set_up.wait), on = 1;
  if (connection < 0) return HCCL_E_TIMEOUT;
  setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  Greeting ours{root.id, rank, config.hcclBufferSize}, theirs;
  if (!set_up.wait.exchange(connection, ours, theirs)) return close(connection), HCCL_E_TIMEOUT;
  if (theirs.root_id != ours.root_id || theirs.rank == rank || theirs.buffer_mb != ours.buffer_mb)
    return close(connection), violation(call, "the ranks disagree");

  const int timeout_seconds = has_timeout ? config.hcclExecTimeOut : kDefaultTimeoutSeconds;
  End* end = new End{connection, rank, timeout_seconds, current_context()};
  standInCountCommunicator(end->context, 1);
  const std::lock_guard lock(state.mutex);
  state.ends.insert(end);
  *comm = end;
  return HCCL_SUCCESS;
}

HcclResult HcclSend(void* source, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm, aclrtStream stream) {
  return enqueue(true, source, count, type, peer, comm, stream);
}

HcclResult HcclRecv(void* target, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm, aclrtStream stream) {
  return enqueue(false, target, count, type, peer, comm, stream);
}

HcclResult HcclCommDestroy(HcclComm comm) {
  const char* call = __func__;
  End* end = find(comm);
  REQUIRE(end && end->context == current_context(), "no such communicator in this context");
  REQUIRE(!end->stream || standInIsSettled(end->stream), "its stream must first finish, or be aborted");
  close(end->socket);
  standInCountCommunicator(end->context, -1);
  const std::lock_guard lock(state.mutex);
  state.ends.erase(end);
  delete end;
  return HCCL_SUCCESS;
}
