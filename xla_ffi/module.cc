#include "ascend/limits.h"
#include "common/capsules.h"
#include "common/handlers.h"
#include "cpu/dispatch.h"

#if defined(DEEPNORM_HAS_CANN_BINDING)
#include "ascend/device.h"
#endif

// XLA already calls all of this from several threads, with no GIL.
PYBIND11_MODULE(_jax_deepnorm_native, module, pybind11::mod_gil_not_used()) {
  using namespace deepnorm;
  module.attr("ffi_version") = FfiVersion();
  module.attr("cpu") = Capsules(CpuHandlers());
  module.def("cpu_instruction_set", [] { return cpu::SelectedKernels().instruction_set; });
  module.def("ascend_refusal", [](const std::string& soc, bool rms, const std::string& dtype,
                                  const std::string& gamma_dtype, int64_t rows, int64_t width) {
    const DType type = ParseDType(dtype);
    return ascend::Refusal(soc,
                           {1, rows, width, type, type, type, ParseDType(gamma_dtype), 1, rms});
  });

#if defined(DEEPNORM_HAS_CANN_BINDING)
  module.attr("ascend_offload") = Capsules(AscendOffloadHandlers());
  module.attr("ascend_resident") = Capsules(AscendResidentHandlers());
  module.def("ascend_library", [](bool rms) {
    ascend::Cann::Get().RequirePair(rms);
    return ascend::Cann::Get().operator_library;
  });
  module.def("ascend_offload_device", ascend::OffloadDeviceId);
  module.def(
      "ascend_soc", [](int32_t id) { return ascend::Device::Get(id).soc(); },
      pybind11::call_guard<pybind11::gil_scoped_release>());
#endif
}
