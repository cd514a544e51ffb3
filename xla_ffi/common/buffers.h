// The FFI signatures that all backends share, and the checks that turn XLA's buffers into a call.
//
// Saved jax.export artifacts hold these operands, results and attributes: never change them.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/calls.h"
#include "xla/ffi/api/ffi.h"

namespace deepnorm {

namespace ffi = xla::ffi;

// Buffers are bound as lists so that one decoder per operation serves every backend.
inline auto BindBuffers() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<float>("alpha");
}

struct Buffers {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  size_t extra_results = 0;  // Trailing results that the backend checks itself.
};

// Each throws std::invalid_argument, naming the buffer that breaks a rule.
// (x, gx, gamma, beta) -> (y, mean, rstd)
Forward DecodeForward(const Buffers& buffers, float alpha, float epsilon);
// (dy, x, gx, gamma, mean, rstd) -> (dx, dgx, dbeta, dgamma)
Backward DecodeBackward(const Buffers& buffers, float alpha);
// (dy, y, gamma, beta, rstd) -> (dx, dgx, dbeta, dgamma)
Backward DecodeBackwardFromOutput(const Buffers& buffers, float alpha);

// From NumPy's name for it. Throws std::invalid_argument for any other.
DType ParseDType(const std::string& name);

// Throws unless the dtypes are among those of WithElementTypes, with float32 parameters.
void CheckOwnKernelTypes(const Call& call);

// Throws unless all three dtypes are the same.
void CheckUniformTypes(const Call& call);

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
};
using Handlers = std::vector<Handler>;

}  // namespace deepnorm
