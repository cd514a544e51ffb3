#include "common/capsules.h"
#include "common/handlers.h"

PYBIND11_MODULE(_jax_deepnorm_cuda, module) {
  module.attr("ffi_version") = deepnorm::FfiVersion();
  module.attr("cuda") = deepnorm::Capsules(deepnorm::CudaHandlers());
  module.attr("architectures") = DEEPNORM_ARCHITECTURES;
}
