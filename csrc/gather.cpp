#include "gather.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <stdexcept>

namespace ascend_kv {
namespace {

constexpr int64_t kMaxRows = 1 << 20;    // Bounds an index to 8 MiB.
constexpr int64_t kTasksPerLaunch = 12;  // Launching an operator takes about 70 us, and a copy task 6.
constexpr size_t kPatternHeader = 2 * kMaxRepeats;

// The source or the target of a plan's entries.
struct End {
  End(int64_t Run::*address, int64_t Repeat::*stride, const Repeats& repeats) : address(address), stride(stride) {
    for (const Repeat& repeat : repeats) (repeat.*stride < 0 ? lowest : highest) += (repeat.count - 1) * repeat.*stride;
  }

  int64_t start(const Run& run) const { return run.*address + lowest; }
  int64_t stop(const Run& run) const { return run.*address + highest + run.length; }

  std::optional<size_t> allocation(const Run& run, const std::vector<Region>& all) const {
    const auto next = std::upper_bound(all.begin(), all.end(), start(run),
                                       [](int64_t at, const Region& region) { return at < region.start; });
    if (next == all.begin() || stop(run) > (next - 1)->start + (next - 1)->size) return std::nullopt;
    return static_cast<size_t>(next - 1 - all.begin());
  }

  int64_t Run::*address;
  int64_t Repeat::*stride;
  int64_t lowest = 0, highest = 0;  // Where an entry's runs start, relative to its first.
};

using Entries = std::vector<Entry>;

// The longest row that divides every run, and every distance between two runs on one side.
int64_t longest_row(const Entries& entries, const Repeats& repeats) {
  int64_t row = 0;
  const Run& first = entries.front().first;
  for (const Entry& entry : entries) {
    const Run& run = entry.first;
    for (const int64_t bytes : {run.length, run.source - first.source, run.target - first.target})
      if (row == 0 || bytes % row) row = std::gcd(row, bytes);  // Most are multiples, and a division is quicker.
  }
  for (const Repeat& repeat : repeats)
    if (repeat.count > 1) row = std::gcd(row, std::gcd(repeat.source_stride, repeat.target_stride));
  return row;
}

bool is_dense(const Entries& entries, const Repeats& repeats, const End& end) {
  int64_t span = entries.front().first.length;
  for (auto repeat = repeats.rbegin(); repeat != repeats.rend(); span *= repeat++->count)
    if (repeat->count > 1 && (*repeat).*end.stride != span) return false;
  for (size_t i = 1; i < entries.size(); ++i)
    if (end.start(entries[i].first) != end.stop(entries[i - 1].first)) return false;
  return true;
}

Matrix matrix_of(const Entries& entries, const Repeats& repeats, const End& end, int64_t row, size_t allocation,
                 int64_t base) {
  int64_t low = INT64_MAX, high = 0;
  for (const Entry& entry : entries) {
    low = std::min(low, end.start(entry.first));
    high = std::max(high, end.stop(entry.first));
  }
  Matrix matrix{allocation, low - base, (high - low) / row, {}};
  if (is_dense(entries, repeats, end)) return matrix;
  RowPattern& pattern = matrix.pattern;
  pattern.reserve(kPatternHeader + 2 * entries.size());
  for (const Repeat& repeat : repeats) pattern.insert(pattern.end(), {repeat.count, repeat.*end.stride / row});
  for (const Entry& entry : entries)
    pattern.insert(pattern.end(), {(entry.first.*end.address - low) / row, entry.first.length / row});
  return matrix;
}

void take_gathers(Plan& plan, const std::vector<Region>& allocations, std::vector<Gather>& gathers) {
  const End source(&Run::source, &Repeat::source_stride, plan.repeats);
  const End target(&Run::target, &Repeat::target_stride, plan.repeats);
  int64_t runs_per_entry = 1;
  for (const Repeat& repeat : plan.repeats) runs_per_entry *= repeat.count;

  Entries left;
  std::map<std::pair<size_t, size_t>, Entries> by_allocations;
  for (const Entry& entry : plan.entries) {
    const auto from = source.allocation(entry.first, allocations), to = target.allocation(entry.first, allocations);
    // Within one allocation the two matrices could overlap, which PyTorch refuses.
    const bool can_gather = entry.from_device && entry.to_device && from && to && from != to;
    (can_gather ? by_allocations[{*from, *to}] : left).push_back(entry);
  }
  for (const auto& [pair, entries] : by_allocations) {
    const int64_t row = longest_row(entries, plan.repeats);
    int64_t rows_per_repeat = 0;
    for (const Entry& entry : entries) rows_per_repeat += entry.first.length / row;
    Gather gather{matrix_of(entries, plan.repeats, source, row, pair.first, allocations[pair.first].start),
                  matrix_of(entries, plan.repeats, target, row, pair.second, allocations[pair.second].start), row};
    const int64_t launches = gather.source.pattern.empty() || gather.target.pattern.empty() ? 1 : 2;
    const bool fits = rows_per_repeat <= kMaxRows / runs_per_entry;
    if (fits && static_cast<int64_t>(entries.size()) * runs_per_entry > launches * kTasksPerLaunch)
      gathers.push_back(std::move(gather));
    else
      left.insert(left.end(), entries.begin(), entries.end());
  }
  plan.entries = std::move(left);
}

}  // namespace

std::vector<int64_t> expand(const RowPattern& pattern) {
  if (pattern.size() < kPatternHeader || pattern.size() % 2) throw std::invalid_argument("not a pattern of rows");
  Repeats repeats;
  for (size_t i = 0; i < kMaxRepeats; ++i) repeats[i] = {pattern[2 * i], pattern[2 * i + 1], 0};
  int64_t count = 0;
  for (size_t i = kPatternHeader; i < pattern.size(); i += 2) count += pattern[i + 1];
  for (const Repeat& repeat : repeats) count *= repeat.count;
  std::vector<int64_t> rows;
  rows.reserve(static_cast<size_t>(count));
  for (size_t i = kPatternHeader; i < pattern.size(); i += 2)
    for_each_run({pattern[i], 0, pattern[i + 1]}, repeats, [&](const Run& run) {
      for (int64_t row = 0; row < run.length; ++row) rows.push_back(run.source + row);
    });
  return rows;
}

std::vector<Gather> take_gathers(std::vector<Plan>& plans, const std::vector<Region>& allocations) {
  std::vector<Gather> gathers;
  for (Plan& plan : plans)
    if (!plan.entries.empty()) take_gathers(plan, allocations, gathers);
  return gathers;
}

}  // namespace ascend_kv
