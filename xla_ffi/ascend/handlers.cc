#include "common/handlers.h"

#include "ascend/device.h"
#include "ascend/launch.h"

namespace deepnorm {
namespace {

ascend::Route RouteFor() { return {ascend::OffloadDeviceId(), std::nullopt}; }
ascend::Route RouteFor(int32_t device, acl::Stream stream) { return {device, stream}; }

// `Where` is empty for offload, and the device and stream for a plugin.
template <class... Where>
ffi::Error RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                      float epsilon, Where... where) {
  return Guarded([&] {
    const Forward call = DecodeForward({operands, results}, alpha, epsilon);
    CheckUniformTypes(call);
    ascend::Run(call, RouteFor(where...));
  });
}

template <class... Where>
ffi::Error RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                       Where... where) {
  return Guarded([&] {
    const Backward call = DecodeBackward({operands, results}, alpha);
    CheckUniformTypes(call);
    ascend::Run(call, RouteFor(where...));
  });
}

using Stream = ffi::PlatformStream<acl::Stream>;

XLA_FFI_DEFINE_HANDLER(kOffloadForward, &RunForward<>, BindBuffers().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER(kOffloadBackward, &RunBackward<>, BindBuffers());
XLA_FFI_DEFINE_HANDLER(
    kResidentForward, (&RunForward<int32_t, acl::Stream>),
    BindBuffers().Attr<float>("epsilon").Ctx<ffi::DeviceOrdinal>().Ctx<Stream>());
XLA_FFI_DEFINE_HANDLER(kResidentBackward, (&RunBackward<int32_t, acl::Stream>),
                       BindBuffers().Ctx<ffi::DeviceOrdinal>().Ctx<Stream>());

}  // namespace

Handlers AscendOffloadHandlers() { return {{"fwd", kOffloadForward}, {"bwd", kOffloadBackward}}; }

Handlers AscendResidentHandlers() {
  return {{"fwd", kResidentForward}, {"bwd", kResidentBackward}};
}

}  // namespace deepnorm
