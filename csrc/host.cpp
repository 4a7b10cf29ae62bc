#include "host.h"

#include <cstring>

namespace ascend_kv {
namespace {

constexpr int64_t kChunk = 32;       // Head slices and NZ tiles are multiples of this.
constexpr int64_t kMaxInline = 256;  // Up to here, calling memmove costs more than the copy.

inline void copy_short(const Run& run) {
  for (int64_t offset = 0; offset < run.length; offset += kChunk) {
    char chunk[kChunk];
    std::memcpy(chunk, pointer(run.source + offset), kChunk);
    std::memcpy(pointer(run.target + offset), chunk, kChunk);
  }
}

inline void copy_any(const Run& run) {
  std::memmove(pointer(run.target), pointer(run.source), static_cast<size_t>(run.length));
}

}  // namespace

void copy_on_host(const std::vector<Plan>& plans) {
  for (const Plan& plan : plans)
    for (const Entry& entry : plan.entries) {
      if (entry.from_device || entry.to_device) continue;
      if (entry.first.length <= kMaxInline && entry.first.length % kChunk == 0)
        for_each_run(entry.first, plan.repeats, [](const Run& run) { copy_short(run); });
      else
        for_each_run(entry.first, plan.repeats, [](const Run& run) { copy_any(run); });
    }
}

}  // namespace ascend_kv
