#include "common/handlers.h"

#include "ascend/device.h"
#include "ascend/launch.h"
#include "common/first_targets.h"

namespace deepnorm {
namespace {

ascend::Route RouteFor() { return {ascend::OffloadDeviceId(), std::nullopt}; }
ascend::Route RouteFor(int32_t device, acl::Stream stream) { return {device, stream}; }

// The operators would ignore an option that they lack, and write through a null result.
template <class AnyCall>
void Require(const AnyCall& call, bool has_the_operators_buffers) {
  const CallKind operators_kind = call.rms ? CallKind::kNoBranch : CallKind::kBranch;
  if (call.kind != operators_kind || !IsBare(call) || !has_the_operators_buffers) {
    throw std::invalid_argument(
        "on Ascend, a call must be the bare layer norm of x and gx with all four gradients, or the "
        "RMS norm of x with no beta and both gradients, and a backward must keep the inputs");
  }
  CheckVendorTypes(call);
}

// `Where` is empty for offload, and the device and stream for a plugin.
template <class... Where>
ffi::Error RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view buffers, float alpha, float factor, int32_t threshold,
                      float epsilon, Where... where) {
  return Guarded([&] {
    const Forward call =
        DecodeForward({operands, results}, {buffers, alpha, factor, threshold}, epsilon, true);
    Require(call, !(call.rms && call.beta));
    ascend::Run(call, RouteFor(where...));
  });
}

template <class... Where>
ffi::Error RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view buffers, float alpha, float factor, int32_t threshold,
                       Where... where) {
  return Guarded([&] {
    const Backward call = DecodeBackward({operands, results}, {buffers, alpha, factor, threshold});
    Require(call, call.dgamma && (call.rms ? !call.dbeta : call.dx && call.dbeta));
    ascend::Run(call, RouteFor(where...));
  });
}

using Stream = ffi::PlatformStream<acl::Stream>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(OffloadForward, &RunForward<>, BindForward());
XLA_FFI_DEFINE_HANDLER_SYMBOL(OffloadBackward, &RunBackward<>, BindBackward());
XLA_FFI_DEFINE_HANDLER_SYMBOL(ResidentForward, (&RunForward<int32_t, acl::Stream>),
                              BindForward().Ctx<ffi::DeviceOrdinal>().Ctx<Stream>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(ResidentBackward, (&RunBackward<int32_t, acl::Stream>),
                              BindBackward().Ctx<ffi::DeviceOrdinal>().Ctx<Stream>());

Handlers AscendOffloadHandlers() { return WithFirstTargets<OffloadForward, OffloadBackward>(); }

Handlers AscendResidentHandlers() { return WithFirstTargets<ResidentForward, ResidentBackward>(); }

}  // namespace deepnorm
