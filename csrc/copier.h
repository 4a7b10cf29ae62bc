// Checks plans against regions and hands each entry to the host or the NPU.
#pragma once

#include <memory>

#include "host.h"
#include "npu.h"

namespace ascend_kv {

// Python's `PlanRunner`. Any number of threads may use one at once.
class Copier {
 public:
  // `npu` may be null if no region is on a device.
  Copier(const std::vector<Region>& regions, std::shared_ptr<Npu> npu) : regions_(regions), npu_(std::move(npu)) {
    for (const Region& region : regions)
      if (region.on_device && !npu_) throw std::invalid_argument("a region is on an NPU, but the device is the CPU");
  }

  const Regions& regions() const { return regions_; }

  void copy(std::vector<Plan> plans) const {
    regions_.check(plans);
    copy_on_host(plans);
    if (npu_) npu_->copy(plans, regions_);
  }

  std::vector<size_t> calls_within_device(std::vector<Plan> plans) const {
    regions_.check(plans);
    std::vector<size_t> calls;
    for (const Plan& plan : plans) calls.push_back(npu_ ? npu_->calls_within_device(plan, regions_) : 0);
    return calls;
  }

 private:
  const Regions regions_;
  const std::shared_ptr<Npu> npu_;
};

}  // namespace ascend_kv
