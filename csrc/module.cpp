// Python bindings; vllm_ascend_kv/_native.pyi describes them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host.h"
#include "plan.h"

namespace py = pybind11;

namespace ascend_kv {
namespace {

using Triple = std::tuple<int64_t, int64_t, int64_t>;

Plan read_plan(py::handle object) {
  const auto column = [&](const char* name) {
    const py::object value = object.attr(name);
    if (!py::isinstance<py::array_t<int64_t>>(value) || py::array(value).ndim() != 1)
      throw py::value_error(std::string("a plan's ") + name + " must be a one-dimensional int64 array");
    return py::reinterpret_borrow<py::array_t<int64_t>>(value);
  };
  const auto sources = column("source"), targets = column("target"), lengths = column("length");
  if (targets.size() != sources.size() || lengths.size() != sources.size())
    throw py::value_error("a plan's source, target and length differ in size");
  const auto repeats = object.attr("repeats").cast<std::vector<Triple>>();
  if (repeats.size() > kMaxRepeats) throw py::value_error("a plan has at most four repeats");

  // A copy, so that no other thread can change a plan between its check and its run.
  Plan plan;
  size_t dimension = kMaxRepeats - repeats.size();
  for (const auto& [count, source_stride, target_stride] : repeats)
    plan.repeats[dimension++] = {count, source_stride, target_stride};
  const auto source = sources.unchecked<1>(), target = targets.unchecked<1>(), length = lengths.unchecked<1>();
  plan.entries.reserve(static_cast<size_t>(sources.size()));
  for (py::ssize_t i = 0; i < source.shape(0); ++i) plan.entries.push_back({{source(i), target(i), length(i)}});
  return plan;
}

std::vector<Plan> read_plans(const py::iterable& objects) {
  std::vector<Plan> plans;
  for (py::handle object : objects) plans.push_back(read_plan(object));
  return plans;
}

class Copier {
 public:
  explicit Copier(const std::vector<std::tuple<int64_t, int64_t, bool>>& regions) : regions_(convert(regions)) {}

  void check(const py::iterable& objects) const {
    std::vector<Plan> plans = read_plans(objects);
    regions_.check(plans);
  }

  void copy(const py::iterable& objects) const {
    std::vector<Plan> plans = read_plans(objects);
    py::gil_scoped_release unlocked;
    regions_.check(plans);
    copy_on_host(plans);
  }

 private:
  static std::vector<Region> convert(const std::vector<std::tuple<int64_t, int64_t, bool>>& tuples) {
    std::vector<Region> regions;
    for (const auto& [start, size, on_device] : tuples) regions.push_back({start, size, on_device});
    return regions;
  }

  Regions regions_;
};

}  // namespace
}  // namespace ascend_kv

PYBIND11_MODULE(_native, module) {
  using namespace ascend_kv;
  py::class_<Copier>(module, "Copier")
      .def(py::init<const std::vector<std::tuple<int64_t, int64_t, bool>>&>())
      .def("check", &Copier::check)
      .def("copy", &Copier::copy);
}
