// Plans and the regions they may touch: the C++ side of vllm_ascend_kv/memory/plan.py.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ascend_kv {

// Memory that plans may touch.
struct Region {
  int64_t start, size;
  bool on_device;
};

// One strided dimension of a plan.
struct Repeat {
  int64_t count = 1, source_stride = 0, target_stride = 0;
};

// Contiguous bytes to copy.
struct Run {
  int64_t source, target, length;
};

constexpr size_t kMaxRepeats = 4;
using Repeats = std::array<Repeat, kMaxRepeats>;  // Outermost first; unused ones have a count of 1.

// One item of a plan: its first run, which the plan's repeats multiply, and whether each end is on the device.
struct Entry {
  Run first;
  bool from_device = false, to_device = false;  // Set by Regions::check.
};

// Entries that share their repeats.
struct Plan {
  std::vector<Entry> entries;
  Repeats repeats;
};

template <typename Visit>
inline void for_each_run(const Run first, const Repeats& repeats, Visit&& visit) {
  const auto [a, b, c, d] = repeats;
  for (int64_t i = 0; i < a.count; ++i)
    for (int64_t j = 0; j < b.count; ++j)
      for (int64_t k = 0; k < c.count; ++k) {
        const int64_t source = first.source + i * a.source_stride + j * b.source_stride + k * c.source_stride;
        const int64_t target = first.target + i * a.target_stride + j * b.target_stride + k * c.target_stride;
        for (int64_t l = 0; l < d.count; ++l)
          visit(Run{source + l * d.source_stride, target + l * d.target_stride, first.length});
      }
}

inline void* pointer(int64_t address) { return reinterpret_cast<void*>(address); }

// The memory that one copier may touch, against which every plan is checked.
class Regions {
 public:
  explicit Regions(std::vector<Region> regions);

  // Notes where each entry's memory is and drops what moves nothing.
  // Throws std::invalid_argument unless every run lies in one region.
  void check(std::vector<Plan>& plans) const;

  // The region that holds all of [start, end), if any.
  const Region* find(int64_t start, int64_t end) const;

 private:
  struct Side;
  bool is_on_device(const Entry& entry, const Repeats& repeats, Side& side) const;
  void check(Plan& plan) const;

  std::vector<Region> regions_;  // Both starts and ends ascend.
};

}  // namespace ascend_kv
