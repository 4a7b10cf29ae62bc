// A stand-in for CANN's runtime, compiled against the vendor's headers. Memory that it has pinned is host memory;
// all other memory counts as the device's. Copies are deferred until their stream is synchronised.
// A task that fails on a stream which stops on failure fails every later call in that stream's context.
#include <acl/acl.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "libascendcl.h"

namespace {

struct Copy {
  void* target;
  const void* source;
  size_t length;
};

// A device's default context, which is the model's, or one from aclrtCreateContext.
struct Context {
  int32_t device;
  bool is_default;
  aclError failure = ACL_SUCCESS;
  int communicators = 0;
};

// Copies that wait for a synchronisation, and tasks that run in turn on threads of their own.
struct Stream {
  explicit Stream(Context* context) : context(context) {}
  bool is_idle() const { return ended == launched; }

  Context* context;
  std::vector<Copy> copies;
  size_t launched = 0, ended = 0;
  bool stops_on_failure = false, has_failed = false, abort_was_tried = false;
  std::atomic<bool> aborted{false};
};

struct Fault {
  int successes;
  aclError code;
};

struct Runtime {
  std::mutex mutex;
  std::condition_variable task_ended;
  std::list<Context> contexts;
  std::list<Stream> streams;
  std::map<uintptr_t, size_t> pinned;
  std::map<uintptr_t, size_t> mapped;  // Host memory that kernels may read.
  std::map<std::string, int> calls;
  std::map<std::string, Fault> faults;
  int tasks = 0;
  std::string violations;
};

Runtime& runtime = *new Runtime;  // Outlives the threads that use it.
thread_local Context* current_context = nullptr;
thread_local std::string recent_error;

void record(const std::string& rule) {
  runtime.violations += rule + "\n";
  std::fprintf(stderr, "A rule of the NPU was broken: %s\n", rule.c_str());  // For tests that have only the log.
}

aclError violation(const char* call, const char* rule, aclError code = ACL_ERROR_RT_PARAM_INVALID) {
  recent_error = rule;
  record(std::string(call) + ": " + rule);
  return code;
}

aclError enter(const char* call, bool despite_failure = false) {
  ++runtime.calls[call];
  if (!current_context) return violation(call, "this thread has set no device", ACL_ERROR_RT_CONTEXT_NULL);
  if (current_context->failure && !despite_failure) {
    recent_error = "a task in this context has failed";
    return current_context->failure;
  }
  const auto fault = runtime.faults.find(call);
  if (fault == runtime.faults.end() || fault->second.successes-- != 0) return ACL_SUCCESS;
  recent_error = "injected fault";
  return fault->second.code;
}

#define ENTER()                         \
  std::unique_lock lock(runtime.mutex); \
  if (const aclError code = enter(__func__)) return code
#define REQUIRE(condition) \
  if (!(condition)) return violation(__func__, #condition)

bool is_pinned(const void* pointer, size_t length) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  auto next = runtime.pinned.upper_bound(address);
  return next != runtime.pinned.begin() && (--next, address + length <= next->first + next->second);
}

// Pageable memory fails this too: a real copy would accept it, but block.
bool matches(aclrtMemcpyKind kind, const Copy& copy) {
  const bool from_host = is_pinned(copy.source, copy.length), to_host = is_pinned(copy.target, copy.length);
  if (from_host) return !to_host && kind == ACL_MEMCPY_HOST_TO_DEVICE;
  return kind == (to_host ? ACL_MEMCPY_DEVICE_TO_HOST : ACL_MEMCPY_DEVICE_TO_DEVICE);
}

Stream* find(aclrtStream handle) {
  for (Stream& stream : runtime.streams)
    if (&stream == handle) return &stream;
  return nullptr;
}

Stream* find_in_current_context(aclrtStream handle) {
  Stream* stream = find(handle);
  return stream && stream->context == current_context ? stream : nullptr;
}

Context* find_context(aclrtContext handle) {
  for (Context& context : runtime.contexts)
    if (&context == handle) return &context;
  return nullptr;
}

void run(Stream& stream, size_t turn, const DeviceTask& task) {
  std::unique_lock lock(runtime.mutex);
  runtime.task_ended.wait(lock, [&] { return stream.ended == turn; });
  if (!stream.aborted && !stream.context->failure) {
    lock.unlock();
    const aclError code = task(stream.aborted);
    lock.lock();
    if (code != ACL_SUCCESS && !stream.aborted) {
      stream.has_failed = true;
      if (stream.stops_on_failure) stream.context->failure = code;
    }
  }
  ++stream.ended;
  runtime.task_ended.notify_all();
}

}  // namespace

const char* aclGetRecentErrMsg() { return recent_error.c_str(); }

aclError aclrtSetDevice(int32_t device) {
  const std::lock_guard lock(runtime.mutex);
  const auto is_its_default = [&](const Context& context) { return context.is_default && context.device == device; };
  const auto found = std::find_if(runtime.contexts.begin(), runtime.contexts.end(), is_its_default);
  current_context = found != runtime.contexts.end() ? &*found : &runtime.contexts.emplace_back(Context{device, true});
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* device) {
  *device = current_context ? current_context->device : -1;
  return current_context ? ACL_SUCCESS : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtCreateContext(aclrtContext* context, int32_t device) {
  ENTER();
  *context = current_context = &runtime.contexts.emplace_back(Context{device, false});
  return ACL_SUCCESS;
}

aclError aclrtDestroyContext(aclrtContext handle) {
  const std::lock_guard lock(runtime.mutex);
  Context* context = find_context(handle);
  REQUIRE(context && !context->is_default);
  REQUIRE(context->communicators == 0);
  for (const Stream& stream : runtime.streams) REQUIRE(stream.context != context || stream.is_idle());
  if (current_context == context) current_context = nullptr;
  runtime.streams.remove_if([&](const Stream& stream) { return stream.context == context; });
  runtime.contexts.remove_if([&](const Context& other) { return &other == context; });
  return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  *context = current_context;
  return current_context ? ACL_SUCCESS : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtSetCurrentContext(aclrtContext handle) {
  const std::lock_guard lock(runtime.mutex);
  REQUIRE(find_context(handle));
  current_context = find_context(handle);
  return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** pointer, size_t size) {
  ENTER();
  REQUIRE(size > 0);
  if (posix_memalign(pointer, 64, size)) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  runtime.pinned[reinterpret_cast<uintptr_t>(*pointer)] = size;
  return ACL_SUCCESS;
}

aclError aclrtFreeHost(void* pointer) {
  ENTER();
  REQUIRE(runtime.pinned.erase(reinterpret_cast<uintptr_t>(pointer)) == 1);
  std::free(pointer);
  return ACL_SUCCESS;
}

aclError aclrtHostRegisterV2(void* pointer, uint64_t size, uint32_t flag) {
  ENTER();
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  REQUIRE(size > 0 && address % 4096 == 0 && (flag == ACL_HOST_REG_PINNED || flag == ACL_HOST_REG_MAPPED));
  REQUIRE((flag == ACL_HOST_REG_PINNED ? runtime.pinned : runtime.mapped).emplace(address, size).second);
  return ACL_SUCCESS;
}

aclError aclrtHostGetDevicePointer(void* host, void** device, uint32_t flag) {
  ENTER();
  REQUIRE(runtime.mapped.count(reinterpret_cast<uintptr_t>(host)) && flag == 0);
  *device = host;
  return ACL_SUCCESS;
}

aclError aclrtHostUnregister(void* pointer) {
  ENTER();
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  REQUIRE(runtime.mapped.erase(address) == 1 || runtime.pinned.erase(address) == 1);
  return ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream* stream) {
  ENTER();
  *stream = &runtime.streams.emplace_back(current_context);
  return ACL_SUCCESS;
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  ENTER();
  REQUIRE(find_in_current_context(stream) && mode <= ACL_STOP_ON_FAILURE);
  find(stream)->stops_on_failure = mode == ACL_STOP_ON_FAILURE;
  return ACL_SUCCESS;
}

// For tasks. A wait that times out leaves them running, and a stream that does not stop on failure hides theirs.
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t milliseconds) {
  ENTER();
  Stream* stream = find_in_current_context(handle);
  REQUIRE(stream && stream->copies.empty() && milliseconds > 0);
  if (!runtime.task_ended.wait_for(lock, std::chrono::milliseconds(milliseconds), [&] { return stream->is_idle(); }))
    return ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
  return stream->aborted ? ACL_ERROR_RT_STREAM_ABORT : stream->context->failure;
}

aclError aclrtStreamAbort(aclrtStream handle) {
  std::unique_lock lock(runtime.mutex);
  Stream* stream = find_in_current_context(handle);
  REQUIRE(stream);
  stream->abort_was_tried = true;
  if (const aclError code = enter(__func__, /*despite_failure=*/true)) return code;
  stream->aborted = true;
  runtime.task_ended.wait(lock, [&] { return stream->is_idle(); });
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
  const std::lock_guard lock(runtime.mutex);
  Stream* stream = find(handle);
  REQUIRE(stream);
  const aclError code = enter(__func__);
  if (code == ACL_SUCCESS)
    for (const Copy& copy : stream->copies) std::memmove(copy.target, copy.source, copy.length);
  stream->copies.clear();
  return code;
}

aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t length, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  ENTER();
  REQUIRE(find(stream) && length > 0 && length <= room);
  REQUIRE(matches(kind, {target, source, length}));
  find(stream)->copies.push_back({target, source, length});
  ++runtime.tasks;
  return ACL_SUCCESS;
}

#ifndef OLD_CANN
aclError aclrtMemcpy2dAsync(void* target, size_t target_pitch, const void* source, size_t source_pitch, size_t width,
                            size_t height, aclrtMemcpyKind kind, aclrtStream stream) {
  ENTER();
  REQUIRE(find(stream));
  REQUIRE(width > 0 && width <= 5000000 && width <= source_pitch && width <= target_pitch);
  REQUIRE(height > 0 && height <= 5242880);
  runtime.tasks += kind == ACL_MEMCPY_DEVICE_TO_DEVICE ? static_cast<int>(height) : 1;  // CANN loops over rows.
  for (size_t row = 0; row < height; ++row) {
    const Copy copy{static_cast<char*>(target) + row * target_pitch,
                    static_cast<const char*>(source) + row * source_pitch, width};
    REQUIRE(matches(kind, copy));
    find(stream)->copies.push_back(copy);
  }
  return ACL_SUCCESS;
}

aclError aclrtMemcpyBatchAsync(void** targets, size_t* rooms, void** sources, size_t* lengths, size_t count,
                               aclrtMemcpyBatchAttr* attributes, size_t* attribute_starts, size_t attribute_count,
                               size_t* failed_index, aclrtStream stream) {
  ENTER();
  REQUIRE(find(stream) && failed_index && count > 0 && count <= 4096);
  REQUIRE(attribute_count == 1 && attribute_starts[0] == 0);
  REQUIRE(std::all_of(attributes->rsv, attributes->rsv + 16, [](uint8_t byte) { return byte == 0; }));
  const bool to_device = attributes->dstLoc.type == ACL_MEM_LOCATION_TYPE_DEVICE;
  const aclrtMemLocation host = to_device ? attributes->srcLoc : attributes->dstLoc;
  const aclrtMemLocation device = to_device ? attributes->dstLoc : attributes->srcLoc;
  REQUIRE(host.type == ACL_MEM_LOCATION_TYPE_HOST && device.type == ACL_MEM_LOCATION_TYPE_DEVICE);
  REQUIRE(device.id == static_cast<uint32_t>(current_context->device));
  for (size_t i = count; i-- > 0;) {  // A batch is unordered.
    *failed_index = i;
    const Copy copy{targets[i], sources[i], lengths[i]};
    REQUIRE(lengths[i] > 0 && lengths[i] <= rooms[i]);
    REQUIRE(matches(to_device ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST, copy));
    find(stream)->copies.push_back(copy);
  }
  *failed_index = SIZE_MAX;
  runtime.tasks += static_cast<int>(count);  // On A2 and A3 a batch is only a loop of copies.
  return ACL_SUCCESS;
}
#endif

int standInCalls(const char* call) {
  const std::lock_guard lock(runtime.mutex);
  return runtime.calls[call];
}

int standInTasks() {
  const std::lock_guard lock(runtime.mutex);
  return runtime.tasks;
}

void standInFail(const char* call, int successes, int code) {
  const std::lock_guard lock(runtime.mutex);
  runtime.faults[call] = {successes, code};
}

int standInQueued() {
  const std::lock_guard lock(runtime.mutex);
  size_t copies = 0;
  for (const Stream& stream : runtime.streams) copies += stream.copies.size();
  return static_cast<int>(copies);
}

int standInContexts() {
  const std::lock_guard lock(runtime.mutex);
  const auto was_created = [](const Context& context) { return !context.is_default; };
  return static_cast<int>(std::count_if(runtime.contexts.begin(), runtime.contexts.end(), was_created));
}

int standInEnter(const char* call) {
  const std::lock_guard lock(runtime.mutex);
  return enter(call);
}

int standInLaunch(void* handle, DeviceTask task) {
  const std::lock_guard lock(runtime.mutex);
  Stream* stream = find_in_current_context(handle);
  REQUIRE(stream);
  std::thread(run, std::ref(*stream), stream->launched++, std::move(task)).detach();
  return ACL_SUCCESS;
}

bool standInIsSettled(void* handle) {
  const std::lock_guard lock(runtime.mutex);
  const Stream* stream = find(handle);
  return stream && stream->is_idle() && (!stream->has_failed || stream->abort_was_tried);
}

bool standInIsModelsContext() { return current_context && current_context->is_default; }

void standInCountCommunicator(void* context, int change) {
  const std::lock_guard lock(runtime.mutex);
  find_context(context)->communicators += change;
}

void standInViolate(const char* rule) {
  const std::lock_guard lock(runtime.mutex);
  record(rule);
}

const char* standInViolations() {
  const std::lock_guard lock(runtime.mutex);
  thread_local std::string taken;
  taken = runtime.violations;
  runtime.violations.clear();
  return taken.c_str();
}
