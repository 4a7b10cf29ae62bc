// Python bindings; vllm_ascend_kv/_native.pyi describes them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "copier.h"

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
  if (!repeats.empty())
    for (const Entry& entry : plan.entries)
      if (entry.first.length != length(0)) throw py::value_error("a plan with repeats must have equal lengths");
  return plan;
}

std::vector<Plan> read_plans(const py::iterable& objects) {
  std::vector<Plan> plans;
  for (py::handle object : objects) plans.push_back(read_plan(object));
  return plans;
}

Copier make_copier(const std::vector<std::tuple<int64_t, int64_t, bool>>& tuples, std::shared_ptr<Npu> npu) {
  std::vector<Region> regions;
  for (const auto& [start, size, on_device] : tuples) regions.push_back({start, size, on_device});
  return Copier(regions, std::move(npu));
}

void check(const Copier& copier, const py::iterable& objects) {
  std::vector<Plan> plans = read_plans(objects);
  copier.regions().check(plans);
}

void copy(const Copier& copier, const py::iterable& objects) {
  std::vector<Plan> plans = read_plans(objects);
  const py::gil_scoped_release unlocked;
  copier.copy(std::move(plans));
}

std::vector<size_t> calls_within_device(const Copier& copier, const py::iterable& objects) {
  return copier.calls_within_device(read_plans(objects));
}

py::object host_view(const Copier& copier, int64_t start, int64_t length) {
  if (start < 0 || length < 0 || length > INT64_MAX - start) return py::none();
  const Region* region = copier.regions().find(start, start + length);
  if (!region || region->on_device) return py::none();
  return py::memoryview::from_memory(pointer(start), length, /*readonly=*/true);
}

}  // namespace
}  // namespace ascend_kv

PYBIND11_MODULE(_native, module) {
  using namespace ascend_kv;
  py::register_exception<acl::Error>(module, "AclError", PyExc_RuntimeError);
  py::class_<Npu, std::shared_ptr<Npu>>(module, "AclDevice")
      .def(py::init<uint32_t, const std::string&>())
      .def("allocate_host", &Npu::allocate_host, py::call_guard<py::gil_scoped_release>())
      .def("free_host", &Npu::free_host, py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("has_batches", &Npu::has_batches)
      .def_property_readonly("has_2d_copies", &Npu::has_2d_copies);
  py::class_<Copier>(module, "PlanRunner")
      .def(py::init(&make_copier), py::arg("regions"), py::arg("npu") = py::none())
      .def("check", &check)
      .def("copy", &copy)
      .def("calls_within_device", &calls_within_device)
      .def("host_view", &host_view);
}
