// What the backward's kernels share.
#pragma once

#include "cpu/tiles.h"

namespace deepnorm::cpu {
namespace {

// The two sources of n. Each maps a row to a function from (column, lanes) to n.
template <class X, class Gx>
auto NormalisedFromInputs(const Backward& call) {
  return [&call](int64_t row) {
    const X* x = Row<X>(call.x, row, call.width);
    const Gx* gx = Row<Gx>(call.gx, row, call.width);
    const Floats alpha = Splat(call.alpha);
    const float mean = call.mean[row], rstd = call.rstd[row];
    return [=](int64_t i, auto lanes) {
      return (MulAdd(alpha, Load(x + i, lanes), Load(gx + i, lanes)) - mean) * rstd;
    };
  };
}

template <class X, class Inverse>
auto NormalisedFromOutput(const Backward& call, int64_t group, Inverse inverse_gamma) {
  const float* beta = Row<float>(call.beta, group, call.width);
  return [=, &call](int64_t row) {
    const X* y = Row<X>(call.y, row, call.width);
    return [=](int64_t i, auto lanes) {
      return (Load(y + i, lanes) - Load(beta + i, lanes)) * inverse_gamma(i, lanes);
    };
  };
}

// Zero where y's rounding has erased n. Rows are found on use: without y, beta is null.
inline auto InverseGamma(const Backward& call, int64_t group) {
  const Erased erased = kErased[static_cast<int>(call.x_type)];
  return [=, &call](int64_t i, auto lanes) {
    const Floats gamma = Load(Row<float>(call.gamma, group, call.width) + i, lanes);
    const Floats beta = Load(Row<float>(call.beta, group, call.width) + i, lanes);
    const Ints lost = (Abs(gamma) < erased.relative * Abs(beta)) | (Abs(gamma) < erased.absolute);
    return lost ? Floats{} : 1 / gamma;
  };
}

// Calls f(X{}, Gx{}, source).
template <class Inverse, class F>
void WithSource(const Backward& call, int64_t group, Inverse inverse_gamma, F f) {
  WithElementTypes<BF16, F16>(call, [&](auto x, auto gx) {
    call.y ? f(x, gx, NormalisedFromOutput<decltype(x)>(call, group, inverse_gamma))
           : f(x, gx, NormalisedFromInputs<decltype(x), decltype(gx)>(call));
  });
}

}  // namespace
}  // namespace deepnorm::cpu
