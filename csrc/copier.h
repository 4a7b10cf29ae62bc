// Checks plans against regions and hands each entry to the host or the NPU.
#pragma once

#include <memory>

#include "gather.h"
#include "host.h"
#include "npu.h"

namespace ascend_kv {

// Python's `PlanRunner`. Any number of threads may use one at once.
class Copier {
 public:
  // `npu` may be null if no region is on a device. `allocations` are those within which the caller can run gathers.
  Copier(const std::vector<Region>& regions, std::shared_ptr<Npu> npu, std::vector<Region> allocations = {})
      : regions_(regions), npu_(std::move(npu)), allocations_(std::move(allocations)) {
    for (const Region& region : regions)
      if (region.on_device && !npu_) throw std::invalid_argument("a region is on an NPU, but the device is the CPU");
  }

  const Regions& regions() const { return regions_; }

  // Copies all but the returned gathers, which are left to the caller.
  std::vector<Gather> copy(std::vector<Plan> plans) const {
    regions_.check(plans);
    copy_on_host(plans);
    if (!npu_) return {};
    std::vector<Gather> gathers = take_gathers(plans, allocations_);
    npu_->copy(plans, regions_);
    return gathers;
  }

 private:
  const Regions regions_;
  const std::shared_ptr<Npu> npu_;
  const std::vector<Region> allocations_;
};

}  // namespace ascend_kv
