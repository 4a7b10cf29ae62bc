#include "host.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ascend_kv {
namespace {

constexpr int64_t kChunk = 32;              // Head slices and NZ tiles are multiples of this.
constexpr int64_t kMaxInline = 256;  // Up to this length, calling memmove costs more than the copy.
constexpr int64_t kLine = 64;
constexpr int64_t kMinStreamed = 1024;      // Shorter runs fill too few whole cache lines to be written past the cache.
constexpr int64_t kMinStreamedLines = 256;  // The same bound for runs that consist of whole cache lines only.
// Targets that are spread this widely are taken not to be in the CPU's cache.
constexpr int64_t kMinColdSpan = 8 << 20;
constexpr size_t kRunsPerBurst = 32;

void move(int64_t source, int64_t target, int64_t length) {
  std::memmove(pointer(target), pointer(source), static_cast<size_t>(length));
}

void copy_cached(const Run& run) {
  if (run.length > kMaxInline || run.length % kChunk) return move(run.source, run.target, run.length);
  for (int64_t offset = 0; offset < run.length; offset += kChunk) {
    char chunk[kChunk];
    std::memcpy(chunk, pointer(run.source + offset), kChunk);
    std::memcpy(pointer(run.target + offset), chunk, kChunk);
  }
}

#ifdef __SSE2__
// Writes past the cache, which saves reading the target first; memmove does so only for megabytes at once.
// The hardware cannot guess where the next run starts, so the source is prefetched across that jump.
void copy_streamed(const Run& run, int64_t next_source) {
  const int64_t lead = std::min<int64_t>(run.length, 4096);
  int64_t offset = -run.target & (kLine - 1);
  move(run.source, run.target, offset);
  for (; offset + kLine <= run.length; offset += kLine) {
    const int64_t ahead = offset + lead;
    __builtin_prefetch(pointer(ahead < run.length ? run.source + ahead : next_source + ahead - run.length), 0, 2);
    for (int64_t part = offset; part < offset + kLine; part += sizeof(__m128i))
      _mm_stream_si128(static_cast<__m128i*>(pointer(run.target + part)),
                       _mm_loadu_si128(static_cast<const __m128i*>(pointer(run.source + part))));
  }
  move(run.source + offset, run.target + offset, run.length - offset);
}

void finish_streaming() { _mm_sfence(); }
#else
// No streaming stores here: Arm cores notice whole-line writes, and bypass the cache by themselves.
void copy_streamed(const Run& run, int64_t) { copy_cached(run); }
void finish_streaming() {}
#endif

bool is_worth_streaming(const Run& run) {
  return run.length >= ((run.target | run.length) % kLine ? kMinStreamed : kMinStreamedLines);
}

bool has_cold_targets(const Plan& plan) {
  int64_t low = INT64_MAX, high = 0;
  for (const Entry& entry : plan.entries) {
    low = std::min(low, entry.first.target);
    high = std::max(high, entry.first.target + entry.first.length);
  }
  return high - low >= kMinColdSpan;
}

// Scattered runs each miss the TLB. Touching a burst of them before copying any lets those misses overlap.
void copy_plan(const Plan& plan) {
  const bool is_cold = has_cold_targets(plan);
  Run burst[kRunsPerBurst];
  size_t count = 0;
  const auto copy_burst = [&] {
    for (size_t i = 0; i < count; ++i)
      if (is_cold && is_worth_streaming(burst[i]))
        copy_streamed(burst[i], burst[std::min(i + 1, count - 1)].source);
      else
        copy_cached(burst[i]);
    count = 0;
  };
  for (const Entry& entry : plan.entries)
    if (!entry.from_device && !entry.to_device)
      for_each_run(entry.first, plan.repeats, [&](const Run& run) {
        __builtin_prefetch(pointer(run.source));
        __builtin_prefetch(pointer(run.source + run.length - 1));
        __builtin_prefetch(pointer(run.target), 1);
        __builtin_prefetch(pointer(run.target + run.length - 1), 1);
        burst[count++] = run;
        if (count == kRunsPerBurst) copy_burst();
      });
  copy_burst();
  if (is_cold) finish_streaming();
}

}  // namespace

void copy_on_host(const std::vector<Plan>& plans) {
  for (const Plan& plan : plans) copy_plan(plan);
}

}  // namespace ascend_kv
