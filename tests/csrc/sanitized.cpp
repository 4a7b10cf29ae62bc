// Runs random plans, sound and unsound, through the copier. Built with AddressSanitizer and UBSan.
#include <acl/acl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "copier.h"
#include "libascendcl.h"

using namespace ascend_kv;

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()

namespace {

constexpr int64_t kSize = 1 << 15;

// An allocation of exactly its region, so that the sanitizer sees a single byte too many.
struct Memory {
  Memory(Npu& npu, bool on_device, int64_t size = kSize) : npu(npu), region{0, size, on_device} {
    region.start = on_device ? reinterpret_cast<int64_t>(std::malloc(size)) : npu.allocate_host(size);
  }
  ~Memory() { region.on_device ? std::free(bytes()) : npu.free_host(region.start); }
  char* bytes() const { return static_cast<char*>(pointer(region.start)); }

  Npu& npu;
  Region region;
};

// What PyTorch does with a gather.
void run(const Gather& gather, const std::vector<Region>& allocations) {
  const auto addresses = [&](const Matrix& matrix) {
    std::vector<int64_t> rows(static_cast<size_t>(matrix.height));
    std::iota(rows.begin(), rows.end(), 0);
    if (!matrix.pattern.empty()) rows = expand(matrix.pattern);
    for (int64_t& row : rows) {
      EXPECT(0 <= row && row < matrix.height);
      row = allocations[matrix.allocation].start + matrix.offset + row * gather.row_bytes;
    }
    return rows;
  };
  const std::vector<int64_t> sources = addresses(gather.source), targets = addresses(gather.target);
  EXPECT(sources.size() == targets.size());
  for (size_t i = 0; i < sources.size(); ++i) std::memcpy(pointer(targets[i]), pointer(sources[i]), gather.row_bytes);
}

void run_plans(const std::shared_ptr<Npu>& npu, bool from_device, bool to_device, unsigned seed) {
  aclrtSetDevice(0);
  std::mt19937_64 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % static_cast<uint64_t>(limit)); };
  const Memory source(*npu, from_device), target(*npu, to_device);
  for (int64_t i = 0; i < kSize; ++i) source.bytes()[i] = static_cast<char>(random());
  std::vector<Region> allocations{source.region, target.region};
  if (source.region.start > target.region.start) std::swap(allocations[0], allocations[1]);
  const Copier copier({source.region, target.region}, npu, allocations);

  int refused = 0, gathers = 0;
  for (int round = 0; round < 500; ++round) {
    // Targets are packed and end with the region; sources are anywhere, with any strides.
    const int64_t length = below(2) ? 32 * (1 + below(10)) : 1 + below(100), entries = 1 + below(3);
    Plan plan;
    int64_t size = length;
    for (size_t i = kMaxRepeats; i-- > 1;) {
      plan.repeats[i] = {1 + below(3), below(1500) - 400, size};
      size *= plan.repeats[i].count;
    }
    for (int64_t i = entries; i > 0; --i)
      plan.entries.push_back({{source.region.start + below(kSize), target.region.start + kSize - i * size, length}});

    std::vector<char> expected(kSize);
    bool sound = true, reads_target = false;
    for (const Entry& entry : plan.entries)
      for_each_run(entry.first, plan.repeats, [&](const Run& run) {
        reads_target |= run.source >= target.region.start && run.source < target.region.start + kSize;
        sound = sound && run.source >= source.region.start && run.source + length <= source.region.start + kSize;
        if (sound) std::memcpy(&expected[run.target - target.region.start], pointer(run.source), length);
      });
    if (reads_target) continue;  // The allocator made the two regions neighbours.
    if (below(4) == 0) {
      constexpr int64_t extremes[] = {INT64_MIN, INT64_MIN + 1, -(int64_t{1} << 62), int64_t{1} << 62, INT64_MAX};
      Run& run = plan.entries.back().first;
      Repeat& repeat = plan.repeats[0] = {2, 1, 1};
      int64_t* fields[] = {&run.source,   &run.target,           &run.length,
                           &repeat.count, &repeat.source_stride, &repeat.target_stride};
      *fields[below(6)] = extremes[below(5)];
      sound = false;
    }
    if (!sound) expected.assign(kSize, 0);

    std::memset(target.bytes(), 0, kSize);
    try {
      for (const Gather& gather : copier.copy({plan})) run(gather, allocations), ++gathers;
      EXPECT(sound);
    } catch (const std::invalid_argument&) {
      EXPECT(!sound);
      ++refused;
    }
    EXPECT(std::memcmp(target.bytes(), expected.data(), kSize) == 0);
  }
  EXPECT(refused > 50 && refused < 450);
  EXPECT((gathers > 0) == (from_device && to_device));
}

// Long runs to targets far apart bypass the cache, whatever their alignment.
void run_cold_plans(Npu& npu) {
  constexpr int64_t kWide = 9 << 20;
  aclrtSetDevice(0);
  const Memory source(npu, false), target(npu, false, kWide);
  for (int64_t i = 0; i < kSize; ++i) source.bytes()[i] = static_cast<char>(1 + i % 251);
  const Copier copier({source.region, target.region}, nullptr);
  for (int64_t length = 1000; length < 6000; length += 37) {
    const int64_t from = kSize - length, to = kWide - length;
    std::memset(target.bytes(), 0, kSize);
    std::memset(target.bytes() + kWide - kSize, 0, kSize);
    Plan plan;
    plan.entries = {{{source.region.start, target.region.start, length}},
                    {{source.region.start + from, target.region.start + to, length}}};
    copier.copy({plan});
    EXPECT(std::memcmp(target.bytes(), source.bytes(), length) == 0 && target.bytes()[length] == 0);
    EXPECT(std::memcmp(target.bytes() + to, source.bytes() + from, length) == 0 && target.bytes()[to - 1] == 0);
  }
}

}  // namespace

int main(int, char** arguments) {
  const auto npu = std::make_shared<Npu>(0, arguments[1]);
  run_cold_plans(*npu);
  for (const bool has_batches : {true, false}) {
    if (!has_batches) standInFail("aclrtMemcpyBatchAsync", 3, ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
    std::vector<std::thread> threads;
    for (unsigned kind = 0; kind < 4; ++kind) threads.emplace_back(run_plans, npu, kind & 1, kind & 2, kind);
    for (std::thread& thread : threads) thread.join();
    EXPECT(npu->has_batches() == has_batches);
  }
  EXPECT(standInCalls("aclrtMemcpy2dAsync") > 0 && standInQueued() == 0 && !*standInViolations());
}
