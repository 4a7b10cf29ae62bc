#include "host.h"

#include <cstring>

namespace ascend_kv {

void copy_on_host(const std::vector<Plan>& plans) {
  for (const Plan& plan : plans)
    for (const Entry& entry : plan.entries)
      if (!entry.from_device && !entry.to_device)
        for_each_run(entry.first, plan.repeats, [](const Run& run) {
          std::memmove(pointer(run.target), pointer(run.source), static_cast<size_t>(run.length));
        });
}

}  // namespace ascend_kv
