// Copies within host memory.
#pragma once

#include "plan.h"

namespace ascend_kv {

// Runs those entries of checked plans that touch no device.
void copy_on_host(const std::vector<Plan>& plans);

}  // namespace ascend_kv
