#include "plan.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>

namespace ascend_kv {
namespace {

int64_t add(int64_t a, int64_t b) {
  int64_t sum;
  if (__builtin_add_overflow(a, b, &sum)) throw std::invalid_argument("addresses overflow 64 bits");
  return sum;
}

int64_t multiply(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) throw std::invalid_argument("repeats overflow 64 bits");
  return product;
}

std::string describe(int64_t start, int64_t length) {
  char text[64];
  std::snprintf(text, sizeof text, "%" PRId64 " bytes at 0x%" PRIx64, length, static_cast<uint64_t>(start));
  return text;
}

}  // namespace

// The source or the target of a plan.
struct Regions::Side {
  Side(const char* name, int64_t Run::*address, int64_t Repeat::*stride, const Repeats& repeats)
      : name(name), address(address) {
    for (const Repeat& repeat : repeats) {
      const int64_t reach = multiply(repeat.count - 1, repeat.*stride);
      int64_t& bound = reach < 0 ? lowest : highest;
      bound = add(bound, reach);
    }
  }

  const char* name;
  int64_t Run::*address;
  int64_t lowest = 0, highest = 0;  // Where an entry's runs start, relative to its first.
  const Region* last = nullptr;     // Consecutive entries mostly share a region.
};

Regions::Regions(std::vector<Region> regions) {
  std::sort(regions.begin(), regions.end(), [](const Region& a, const Region& b) { return a.start < b.start; });
  for (const Region& region : regions) {
    if (region.size == 0) continue;
    if (region.start <= 0 || region.size < 0 || region.size > INT64_MAX - region.start)
      throw std::invalid_argument(describe(region.start, region.size) + " cannot be a region");
    if (regions_.empty() || region.start + region.size > regions_.back().start + regions_.back().size)
      regions_.push_back(region);
  }
}

const Region* Regions::find(int64_t start, int64_t end) const {
  const auto next = std::upper_bound(regions_.begin(), regions_.end(), start,
                                     [](int64_t address, const Region& region) { return address < region.start; });
  if (next == regions_.begin()) return nullptr;
  const Region& region = *(next - 1);
  return end <= region.start + region.size ? &region : nullptr;
}

bool Regions::is_on_device(const Entry& entry, const Repeats& repeats, Side& side) const {
  const int64_t start = add(entry.first.*side.address, side.lowest);
  const int64_t end = add(add(entry.first.*side.address, side.highest), entry.first.length);
  if (!side.last || start < side.last->start || end > side.last->start + side.last->size) side.last = find(start, end);
  if (side.last) return side.last->on_device;

  // The repeats may step from one region to another.
  Run first{0, 0, entry.first.length};
  first.*side.address = entry.first.*side.address;
  Repeats own = repeats;
  for (Repeat& repeat : own) (side.address == &Run::source ? repeat.target_stride : repeat.source_stride) = 0;
  std::optional<bool> on_device;
  for_each_run(first, own, [&](const Run& run) {
    const Region* region = find(run.*side.address, run.*side.address + run.length);
    if (!region || on_device.value_or(region->on_device) != region->on_device)
      throw std::invalid_argument(std::string("the ") + side.name + " run of " +
                                  describe(run.*side.address, run.length) +
                                  (region ? " mixes host and device memory in one entry" : " lies in no region"));
    on_device = region->on_device;
  });
  return *on_device;
}

void Regions::check(Plan& plan) const {
  int64_t runs_per_entry = 1;
  for (const Repeat& repeat : plan.repeats) {
    if (repeat.count < 0) throw std::invalid_argument("a repeat has a negative count");
    runs_per_entry = multiply(runs_per_entry, repeat.count);
  }
  if (runs_per_entry == 0) return plan.entries.clear();

  Side source("source", &Run::source, &Repeat::source_stride, plan.repeats);
  Side target("target", &Run::target, &Repeat::target_stride, plan.repeats);
  size_t kept = 0;
  for (Entry entry : plan.entries) {
    if (entry.first.length == 0) continue;
    if (entry.first.length < 0)
      throw std::invalid_argument("the run of " + describe(entry.first.source, entry.first.length) +
                                  " has a negative length");
    entry.from_device = is_on_device(entry, plan.repeats, source);
    entry.to_device = is_on_device(entry, plan.repeats, target);
    plan.entries[kept++] = entry;
  }
  plan.entries.resize(kept);
}

void Regions::check(std::vector<Plan>& plans) const {
  for (size_t i = 0; i < plans.size(); ++i) {
    try {
      check(plans[i]);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("plan " + std::to_string(i) + ": " + error.what());
    }
  }
}

}  // namespace ascend_kv
