#include "common/handlers.h"

#include "common/first_targets.h"
#include "cuda/device.h"
#include "cuda/launch.h"

namespace deepnorm {
namespace {

ffi::Error RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view buffers, float alpha, float factor, int32_t threshold,
                      float epsilon, cudaStream_t stream) {
  return Guarded([&] {
    const Forward call =
        DecodeForward({operands, results}, {buffers, alpha, factor, threshold}, epsilon);
    CheckOwnKernelTypes(call);
    cuda::Launch(call, stream);
  });
}

// The workspace is a last result, so that XLA owns it and a command buffer can replay the call.
ffi::Error RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view buffers, float alpha, float factor, int32_t threshold,
                       cudaStream_t stream) {
  return Guarded([&] {
    const Backward call =
        DecodeBackward({operands, results, 1}, {buffers, alpha, factor, threshold});
    CheckOwnKernelTypes(call);
    auto buffer = results.get<ffi::AnyBuffer>(results.size() - 1);
    if (!buffer.has_value() || (*buffer)->element_type() != ffi::F32) {
      throw std::invalid_argument("the workspace must be a float32 array");
    }
    const int64_t floats = (*buffer)->element_count();
    cuda::Launch(call, {(*buffer)->typed_data<float>(), floats}, stream);
  });
}

// CUDA would load each kernel at its first launch, and may wait for the card to be idle to do so.
// Beside a collective that waits for another card, that can hang.
ffi::Error LoadKernels(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return Guarded(cuda::CurrentCard);
}

using Stream = ffi::PlatformStream<cudaStream_t>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(CudaForward, RunForward, BindForward().Ctx<Stream>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(CudaBackward, RunBackward, BindBackward().Ctx<Stream>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    CudaInitialize, LoadKernels,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().RemainingArgs().RemainingRets().Attrs());

Handlers CudaHandlers() {
  Handlers handlers = WithFirstTargets<CudaForward, CudaBackward>();
  for (Handler& handler : handlers) handler.initialize = CudaInitialize;
  return handlers;
}

}  // namespace deepnorm
