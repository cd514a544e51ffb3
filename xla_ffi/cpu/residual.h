// h = alpha*x + branch for one row, rounded the same way in every kernel.
#pragma once

#include "cpu/dropout.h"
#include "cpu/tiles.h"

namespace deepnorm::cpu {
namespace {

// The block's options are chosen at run time, by branches that always go the same way. Only the
// bare call, which has none, is compiled apart.
template <class X, class Gx, bool kBare>
struct Residual {
  static constexpr bool kIsBare = kBare;

  // `row_mask` is where FillMask puts this row's.
  template <class Call>
  Residual(const Call& call, int64_t group, int64_t row, const float* row_mask)
      : x(RowIfAny<X>(call.x, row, call.width)),
        gx(RowIfAny<Gx>(call.gx, row, call.width)),
        alphas(RowIfAny<float>(call.block.alphas, group, call.width)),
        bias(RowIfAny<float>(call.block.bias, group, call.width)),
        scale(RowIfAny<float>(call.block.scale, group, call.width)),
        mask(call.block.row_keys ? row_mask : nullptr),
        alpha(call.alpha),
        gain(call.block.gain) {}

  template <class Lanes>
  Floats Alpha(int64_t i, Lanes lanes) const {
    return !kBare && alphas ? Load(alphas + i, lanes) : Splat(alpha);
  }

  // Not a product, so that a dropped inf is 0.
  Floats Drop(Floats v, int64_t i) const {
    return !kBare && mask ? Floats(Words(v) & ~Words(Load(mask + i))) : v;
  }

  template <class Lanes>
  Floats Biased(int64_t i, Lanes lanes) const {
    const Floats v = Load(gx + i, lanes);
    return !kBare && bias ? v + Load(bias + i, lanes) : v;
  }

  Floats Amplify(Floats v) const { return kBare ? v : v * gain; }

  template <class Lanes>
  Floats Scale(Floats v, int64_t i, Lanes lanes) const {
    return !kBare && scale ? v * Load(scale + i, lanes) : v;
  }

  template <class Lanes>
  Floats operator()(int64_t i, Lanes lanes) const {
    const Floats branch = Scale(Amplify(Drop(Biased(i, lanes), i)), i, lanes);
    return MulAdd(Alpha(i, lanes), Load(x + i, lanes), branch);
  }

  const X* x;
  const Gx* gx;
  const float *alphas, *bias, *scale, *mask;
  float alpha, gain;
};

// Calls f with the row's Residual.
template <class X, class Gx, class Call, class F>
auto WithResidual(const Call& call, bool bare, int64_t group, int64_t row, const float* mask, F f) {
  return bare ? f(Residual<X, Gx, true>(call, group, row, mask))
              : f(Residual<X, Gx, false>(call, group, row, mask));
}

}  // namespace
}  // namespace deepnorm::cpu
