#include "npu.h"

#include <algorithm>

namespace ascend_kv {
namespace {

constexpr size_t kMaxBatch = 4096;       // No limit is documented; this is what Mooncake submits.
constexpr int64_t kMaxPitch = 5000000;   // The documented limit on a 2D copy's width, applied to its pitches too.
constexpr int64_t kMinHeight = 3;  // Any two ascending runs are evenly spaced, so scattered ones would leave the batch.
constexpr int64_t kMaxHeight = 5242880;

bool has_kind(const Entry& entry, acl::Kind kind) {
  return entry.from_device == (kind != acl::kHostToDevice) && entry.to_device == (kind != acl::kDeviceToHost);
}

bool is_unsupported(acl::Code code) {
  return code == acl::kApiUnsupported || code == acl::kFeatureUnsupported || code == acl::kRuntimeFeatureUnsupported;
}

}  // namespace

// Equal runs at a constant pitch: one 2D copy.
struct Npu::Rows {
  Run first;
  Repeat repeat;

  bool extend(const Run& run, const Regions& regions) {
    if (run.length != first.length || repeat.count == kMaxHeight) return false;
    const int64_t source_pitch = run.source - first.source - (repeat.count - 1) * repeat.source_stride;
    const int64_t target_pitch = run.target - first.target - (repeat.count - 1) * repeat.target_stride;
    if (repeat.count > 1 && (source_pitch != repeat.source_stride || target_pitch != repeat.target_stride))
      return false;
    if (std::min(source_pitch, target_pitch) < run.length || std::max(source_pitch, target_pitch) > kMaxPitch)
      return false;
    if (!regions.find(first.source, run.source + run.length) || !regions.find(first.target, run.target + run.length))
      return false;
    repeat = {repeat.count + 1, source_pitch, target_pitch};
    return true;
  }
};

// Single runs in one direction, as the arguments of aclrtMemcpyBatchAsync. They are kept until the stream has finished,
// in case CANN reads them late.
struct Npu::Batch {
  Batch(acl::Kind kind, uint32_t device) : kind(kind) {
    const acl::Location host{0, acl::kHost}, npu{device, acl::kDevice};
    attributes.source = kind == acl::kHostToDevice ? host : npu;
    attributes.target = kind == acl::kHostToDevice ? npu : host;
  }

  void add(const Rows& rows) {
    for (int64_t row = 0; row < rows.repeat.count; ++row) {
      sources.push_back(pointer(rows.first.source + row * rows.repeat.source_stride));
      targets.push_back(pointer(rows.first.target + row * rows.repeat.target_stride));
      lengths.push_back(static_cast<size_t>(rows.first.length));
    }
  }

  acl::Kind kind;
  std::vector<void*> sources, targets;
  std::vector<size_t> lengths;
  acl::BatchAttributes attributes{};
  size_t attribute_start = 0, failed_index = 0;
};

Npu::Npu(uint32_t index, const std::string& library)
    : api_(library),
      index_(index),
      has_batches_(api_.aclrtMemcpyBatchAsync != nullptr),
      has_2d_copies_(api_.aclrtMemcpy2dAsync != nullptr) {}

int64_t Npu::allocate_host(size_t size) const {
  void* address = nullptr;
  api_.check("aclrtMallocHost", api_.aclrtMallocHost(&address, size));
  return reinterpret_cast<int64_t>(address);
}

void Npu::free_host(int64_t address) const { api_.check("aclrtFreeHost", api_.aclrtFreeHost(pointer(address))); }

void Npu::pin_host(int64_t address, size_t size) const {
  if (!api_.aclrtHostRegisterV2 || !api_.aclrtHostUnregister) throw acl::Error("this CANN lacks aclrtHostRegisterV2");
  api_.check("aclrtHostRegisterV2", api_.aclrtHostRegisterV2(pointer(address), size, acl::kRegisterPinned));
}

void Npu::unpin_host(int64_t address) const {
  if (api_.aclrtHostUnregister) api_.check("aclrtHostUnregister", api_.aclrtHostUnregister(pointer(address)));
}

std::vector<Npu::Rows> Npu::rows_of(const Plan& plan, acl::Kind kind, const Regions& regions) {
  Repeats repeats = plan.repeats;  // The longest dimension goes innermost, where it becomes the height.
  std::stable_sort(repeats.begin(), repeats.end(), [](const Repeat& a, const Repeat& b) { return a.count < b.count; });
  std::vector<Rows> all;
  for (const Entry& entry : plan.entries)
    if (has_kind(entry, kind))
      for_each_run(entry.first, repeats, [&](const Run& run) {
        if (all.empty() || !all.back().extend(run, regions)) all.push_back({run, {}});
      });
  return all;
}

// To or from the host, a 2D copy is one task for the device, whereas a batch is one for each run.
void Npu::enqueue(const std::vector<Plan>& plans, const Regions& regions, Batch& batch, acl::Stream stream) {
  for (const Plan& plan : plans)
    for (const Rows& rows : rows_of(plan, batch.kind, regions))
      if (rows.repeat.count < kMinHeight || !enqueue_2d(rows, batch.kind, stream)) batch.add(rows);
  enqueue(batch, stream);
}

bool Npu::enqueue_2d(const Rows& rows, acl::Kind kind, acl::Stream stream) {
  if (!has_2d_copies_) return false;
  const auto [height, source_pitch, target_pitch] = rows.repeat;
  const acl::Code code = api_.aclrtMemcpy2dAsync(
      pointer(rows.first.target), static_cast<size_t>(target_pitch), pointer(rows.first.source),
      static_cast<size_t>(source_pitch), static_cast<size_t>(rows.first.length), static_cast<size_t>(height), kind,
      stream);
  // A CANN from before 2D copies within a device may call that direction an invalid parameter.
  const bool is_invalid = code == acl::kInvalidParam || code == acl::kRuntimeInvalidParam;
  if (is_unsupported(code) || (is_invalid && kind == acl::kDeviceToDevice)) return has_2d_copies_ = false;
  api_.check("aclrtMemcpy2dAsync", code);
  return true;
}

void Npu::enqueue(Batch& batch, acl::Stream stream) {
  size_t i = 0;
  while (i < batch.lengths.size() && has_batches_ && batch.kind != acl::kDeviceToDevice) {
    const size_t count = std::min(kMaxBatch, batch.lengths.size() - i);
    const acl::Code code =
        api_.aclrtMemcpyBatchAsync(&batch.targets[i], &batch.lengths[i], &batch.sources[i], &batch.lengths[i], count,
                                   &batch.attributes, &batch.attribute_start, 1, &batch.failed_index, stream);
    if (is_unsupported(code)) {
      has_batches_ = false;
    } else {
      api_.check("aclrtMemcpyBatchAsync", code);
      i += count;
    }
  }
  for (; i < batch.lengths.size(); ++i)
    api_.check("aclrtMemcpyAsync", api_.aclrtMemcpyAsync(batch.targets[i], batch.lengths[i], batch.sources[i],
                                                         batch.lengths[i], batch.kind, stream));
}

acl::Stream Npu::take_stream() {
  const std::lock_guard lock(mutex_);
  acl::Stream stream = nullptr;
  if (idle_streams_.empty()) {
    api_.check("aclrtCreateStream", api_.aclrtCreateStream(&stream));
  } else {
    stream = idle_streams_.back();
    idle_streams_.pop_back();
  }
  return stream;
}

acl::Code Npu::finish(acl::Stream stream) {
  const acl::Code code = api_.aclrtSynchronizeStream(stream);
  const std::lock_guard lock(mutex_);
  idle_streams_.push_back(stream);
  return code;
}

void Npu::copy(const std::vector<Plan>& plans, const Regions& regions) {
  const auto touches_device = [](const Plan& plan) {
    return std::any_of(plan.entries.begin(), plan.entries.end(),
                       [](const Entry& entry) { return entry.from_device || entry.to_device; });
  };
  if (std::none_of(plans.begin(), plans.end(), touches_device)) return;

  Batch batches[] = {{acl::kHostToDevice, index_}, {acl::kDeviceToHost, index_}, {acl::kDeviceToDevice, index_}};
  const acl::Stream stream = take_stream();
  try {
    for (Batch& batch : batches) enqueue(plans, regions, batch, stream);
  } catch (...) {
    finish(stream);  // What was queued must not land after the caller has reused the memory.
    throw;
  }
  api_.check("aclrtSynchronizeStream", finish(stream));
}

}  // namespace ascend_kv
