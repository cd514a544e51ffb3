#include "common/handlers.h"

#include "cuda/launch.h"

namespace deepnorm {
namespace {

ffi::Error RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                      float epsilon, cudaStream_t stream) {
  return Guarded([&] {
    const Forward call = DecodeForward({operands, results}, alpha, epsilon);
    CheckOwnKernelTypes(call);
    cuda::Launch(call, stream);
  });
}

// The workspace is a last result, so that XLA owns it and a command buffer can replay the call.
template <auto kDecode>
ffi::Error RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                       cudaStream_t stream) {
  return Guarded([&] {
    const Backward call = kDecode({operands, results, 1}, alpha);
    CheckOwnKernelTypes(call);
    auto buffer = results.get<ffi::AnyBuffer>(results.size() - 1);
    if (!buffer.has_value() || (*buffer)->element_type() != ffi::F32) {
      throw std::invalid_argument("the workspace must be a float32 array");
    }
    const int64_t floats = (*buffer)->element_count();
    const cuda::Workspace workspace{(*buffer)->typed_data<float>(),
                                    floats / (call.groups * 2 * call.width)};
    cuda::Launch(call, workspace, stream);
  });
}

using Stream = ffi::PlatformStream<cudaStream_t>;

XLA_FFI_DEFINE_HANDLER(kForward, RunForward, BindBuffers().Attr<float>("epsilon").Ctx<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, RunBackward<DecodeBackward>, BindBuffers().Ctx<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackwardFromOutput, RunBackward<DecodeBackwardFromOutput>,
                       BindBuffers().Ctx<Stream>(), {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handlers CudaHandlers() {
  return {{"fwd", kForward}, {"bwd", kBackward}, {"bwd_from_output", kBackwardFromOutput}};
}

}  // namespace deepnorm
