// The FFI signatures that all backends share, and the checks that turn XLA's buffers into a call.
//
// Saved jax.export artifacts hold these operands, results and attributes: never change them.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/calls.h"
#include "xla/ffi/api/ffi.h"

namespace deepnorm {

namespace ffi = xla::ffi;

// There are two targets, "fwd_block" and "bwd_block". Buffers are bound as lists and named by an
// attribute, so that one decoder per target serves every backend and every option.
inline auto BindBackward() {
  return ffi::Ffi::Bind()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("buffers")
      .Attr<float>("alpha")
      .Attr<float>("gain")  // `Extras::factor`. Stored exports fix the name.
      .Attr<int32_t>("threshold");
}
inline auto BindForward() { return BindBackward().Attr<float>("epsilon"); }

struct Attributes {
  std::string_view buffers;  // Names, such as "x gx gamma beta -> y mean rstd".
  float alpha, factor;
  int32_t threshold;
};

struct Buffers {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  size_t extra_results = 0;  // Trailing results that the backend checks itself.
};

// Each throws std::invalid_argument, naming the buffer that breaks a rule. Brackets mark what may
// be left out, and `extras` stands for [alpha] [branch_bias] [branch_scale] [row_key].
// The RMS norm has no mean, and calls its rstd "rrms", for reciprocal root mean square. That name
// alone tells the norm, so a handler that knows no RMS refuses it, and never subtracts a mean.
// A call with no branch has no gx, dgx, extras or h, and its alpha and its factor are 1.
// (x, [gx], gamma, beta, extras) -> (y, [h], mean, rstd)
// The names "rstd_or_0" and "rrms_or_0" ask for `Forward::overflow_gives_zero`.
// With `beta_optional`, the RMS norm may lack beta.
Forward DecodeForward(const Buffers& buffers, Attributes attributes, float epsilon,
                      bool beta_optional = false);
// (dy, gamma, rstd, extras, source) -> ([dx], [dgx], [dbeta], [dgamma], [dalpha], [dbranch_bias],
//                                      [dbranch_scale])
// The source is (x, [gx], mean), (y, beta, [x], [gx]), or (h, [dh], mean, [x], [gx]).
Backward DecodeBackward(const Buffers& buffers, Attributes attributes);

// From NumPy's name for it. Throws std::invalid_argument for any other.
DType ParseDType(const std::string& name);

// Throws unless the dtypes are among those of WithElementTypes, with float32 parameters.
void CheckOwnKernelTypes(const Call& call);

// Throws unless all four dtypes are the same. The RMS norm's gamma may also be float32.
void CheckVendorTypes(const Call& call);

// No exception may cross into XLA.
template <class F>
ffi::Error Guarded(F body) {
  const auto error = [](ffi::ErrorCode code, const char* message) {
    return ffi::Error(code, std::string("jax_deepnorm: ") + message);
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of host memory for scratch space");
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

struct Handler {
  const char* operation;  // The target's name after "jax_deepnorm_<backend>_".
  XLA_FFI_Handler* function;
  XLA_FFI_Handler* initialize = nullptr;  // XLA calls it before any part of the program runs.
};
using Handlers = std::vector<Handler>;

}  // namespace deepnorm
