// Python bindings; vllm_ascend_kv/_hccl.pyi describes them.
#include <pybind11/pybind11.h>

#include "hccl_communicator.h"

namespace py = pybind11;

namespace ascend_kv::hccl {
namespace {

Communicator* make_communicator(const Libraries& libraries, int32_t device, uint32_t rank, uint32_t buffer_mb,
                                int32_t wait_ms, int32_t hccl_timeout_seconds) {
  return new Communicator(libraries, device, rank, {buffer_mb, wait_ms, hccl_timeout_seconds});
}

py::bytes make_root_info(Communicator& communicator) {
  std::string root_info;
  {
    const py::gil_scoped_release unlocked;
    root_info = communicator.make_root_info();
  }
  return root_info;
}

}  // namespace
}  // namespace ascend_kv::hccl

PYBIND11_MODULE(_hccl, module) {
  using namespace ascend_kv;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::register_local_exception<acl::Error>(module, "HcclError", PyExc_RuntimeError);
  py::class_<hccl::Libraries>(module, "Libraries").def(py::init<const std::string&, const std::string&>());
  py::class_<hccl::Communicator>(module, "Communicator")
      .def(py::init(&hccl::make_communicator), py::arg("libraries"), py::arg("device"), py::arg("rank"), py::kw_only(),
           py::arg("buffer_mb"), py::arg("wait_ms"), py::arg("hccl_timeout_seconds"))
      .def("make_root_info", &hccl::make_root_info)
      .def("join", &hccl::Communicator::join, Unlocked())
      .def("move", &hccl::Communicator::move, Unlocked())
      .def("close", &hccl::Communicator::close, Unlocked());
}
