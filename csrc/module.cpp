// Python bindings; vllm_ascend_kv/_native.pyi describes them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "copier.h"

namespace py = pybind11;

namespace ascend_kv {
namespace {

using Triple = std::tuple<int64_t, int64_t, int64_t>;
using RegionTuples = std::vector<std::tuple<int64_t, int64_t, bool>>;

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

std::vector<Region> read_regions(const RegionTuples& tuples) {
  std::vector<Region> regions;
  for (const auto& [start, size, on_device] : tuples) regions.push_back({start, size, on_device});
  return regions;
}

Copier make_copier(const RegionTuples& regions, std::shared_ptr<Npu> npu, const RegionTuples& allocations) {
  return Copier(read_regions(regions), std::move(npu), read_regions(allocations));
}

void check(const Copier& copier, const py::iterable& objects) {
  std::vector<Plan> plans = read_plans(objects);
  copier.regions().check(plans);
}

// A pattern becomes bytes, so that Python can use it as a key.
py::tuple to_python(const Matrix& matrix) {
  const RowPattern& rows = matrix.pattern;
  const py::bytes pattern(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(int64_t));
  return py::make_tuple(matrix.allocation, matrix.offset, matrix.height, pattern);
}

py::list copy(const Copier& copier, const py::iterable& objects) {
  std::vector<Plan> plans = read_plans(objects);
  std::vector<Gather> gathers;
  {
    const py::gil_scoped_release unlocked;
    gathers = copier.copy(std::move(plans));
  }
  py::list left;
  for (const Gather& gather : gathers)
    left.append(py::make_tuple(to_python(gather.source), to_python(gather.target), gather.row_bytes));
  return left;
}

py::array_t<int64_t> rows_of(std::string_view bytes) {
  RowPattern pattern(bytes.size() / sizeof(int64_t));
  std::copy_n(bytes.data(), pattern.size() * sizeof(int64_t), reinterpret_cast<char*>(pattern.data()));
  std::vector<int64_t> rows;
  {
    const py::gil_scoped_release unlocked;
    rows = expand(pattern);
  }
  return py::array_t<int64_t>(static_cast<py::ssize_t>(rows.size()), rows.data());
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
      .def("pin_host", &Npu::pin_host, py::call_guard<py::gil_scoped_release>())
      .def("unpin_host", &Npu::unpin_host, py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("has_batches", &Npu::has_batches)
      .def_property_readonly("has_2d_copies", &Npu::has_2d_copies);
  module.def("rows_of", &rows_of);
  py::class_<Copier>(module, "PlanRunner")
      .def(py::init(&make_copier), py::arg("regions"), py::arg("npu") = py::none(),
           py::arg("allocations") = RegionTuples{})
      .def("check", &check)
      .def("copy", &copy)
      .def("host_view", &host_view);
}
