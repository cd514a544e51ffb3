#include "common/capsules.h"
#include "common/handlers.h"
#include "cuda/device.h"

PYBIND11_MODULE(_jax_deepnorm_cuda, module, pybind11::mod_gil_not_used()) {
  module.attr("ffi_version") = deepnorm::FfiVersion();
  module.attr("cuda") = deepnorm::Capsules(deepnorm::CudaHandlers());
  module.attr("architectures") = DEEPNORM_ARCHITECTURES;
  module.def("probe", deepnorm::cuda::Probe, pybind11::call_guard<pybind11::gil_scoped_release>());
}
