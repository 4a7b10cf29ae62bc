// Turns scattered copies within an NPU into row gathers, which vllm_ascend_kv/memory/gather.py runs with PyTorch.
//
// ACL spends one device task on each run, also within a 2D copy. If the memory on each side is seen as a matrix whose
// rows divide every run, one operator moves all the runs between two allocations.
#pragma once

#include <vector>

#include "plan.h"

namespace ascend_kv {

// The rows that a gather touches on one side, in order. The same blocks of another layer have an equal pattern.
// It holds the count and the stride of each of the four repeats, then the first row and the length of each entry.
using RowPattern = std::vector<int64_t>;

std::vector<int64_t> expand(const RowPattern& pattern);

// The matrix on one side of a gather.
struct Matrix {
  size_t allocation;
  int64_t offset, height;
  RowPattern pattern;  // Empty if the gather takes every row, in order.
};

struct Gather {
  Matrix source, target;
  int64_t row_bytes;
};

// Removes from checked plans the entries that are cheaper to gather than to copy, and returns their gathers.
// `allocations` are the device memory that PyTorch can address. They ascend and do not overlap.
std::vector<Gather> take_gathers(std::vector<Plan>& plans, const std::vector<Region>& allocations);

}  // namespace ascend_kv
