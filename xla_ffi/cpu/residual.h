// h = alpha*x + branch for one row, rounded the same way in every kernel.
#pragma once

#include <type_traits>

#include "cpu/dropout.h"
#include "cpu/tiles.h"

namespace deepnorm::cpu {
namespace {

// Options are chosen at run time, by branches that always go the same way. Several of them for each
// vector cost as much as the arithmetic, so the two commonest sets of them are compiled apart.
// kBiased has a bias, and perhaps dropout and a factor. kAlone, for a forward, has no branch.
enum class Variant { kBare, kBiased, kAny, kAlone };

// Calls f(variant), with the call's Variant as a constant.
template <class Call, class F>
void WithVariant(const Call& call, F f) {
  if (IsBare(call)) return f(std::integral_constant<Variant, Variant::kBare>{});
  if (call.extras.bias && IsBare(call, Extras::kBias | Extras::kDropout | Extras::kFactor))
    return f(std::integral_constant<Variant, Variant::kBiased>{});
  return f(std::integral_constant<Variant, Variant::kAny>{});
}

template <class X, class Gx, Variant kVariant>
struct Residual {
  static constexpr bool kBare = kVariant == Variant::kBare, kAny = kVariant == Variant::kAny;

  // `row_mask` is where FillMask puts this row's.
  template <class Call>
  Residual(const Call& call, int64_t group, int64_t row, const float* row_mask)
      : x(RowIfAny<X>(call.x, row, call.width)),
        gx(RowIfAny<Gx>(call.gx, row, call.width)),
        alphas(RowIfAny<float>(call.extras.alphas, group, call.width)),
        bias(RowIfAny<float>(call.extras.bias, group, call.width)),
        scale(RowIfAny<float>(call.extras.scale, group, call.width)),
        mask(call.extras.row_keys ? row_mask : nullptr),
        alpha(call.alpha),
        factor(call.extras.factor) {}

  template <class Lanes>
  Floats Alpha(int64_t i, Lanes lanes) const {
    return kAny && alphas ? Load(alphas + i, lanes) : Splat(alpha);
  }

  // Not a product, so that a dropped inf is 0.
  Floats Drop(Floats v, int64_t i) const {
    return !kBare && mask ? Floats(Words(v) & ~Words(Load(mask + i))) : v;
  }

  template <class Lanes>
  Floats Scale(Floats v, int64_t i, Lanes lanes) const {
    return kAny && scale ? v * Load(scale + i, lanes) : v;
  }

  // The branch, but for its scale.
  template <class Lanes>
  Floats Unscaled(int64_t i, Lanes lanes) const {
    const Floats v = Load(gx + i, lanes);
    if (kBare) return v;
    return Drop(!kAny || bias ? v + Load(bias + i, lanes) : v, i) * factor;
  }

  template <class Lanes>
  Floats operator()(int64_t i, Lanes lanes) const {
    if (kVariant == Variant::kAlone) return Load(x + i, lanes);
    return MulAdd(Alpha(i, lanes), Load(x + i, lanes), Scale(Unscaled(i, lanes), i, lanes));
  }

  template <class Lanes>
  Floats BranchGradient(Floats dh, int64_t i, Lanes lanes) const {
    return kBare ? dh : Drop(Scale(dh * factor, i, lanes), i);
  }

  const X* x;
  const Gx* gx;
  const float *alphas, *bias, *scale, *mask;
  float alpha, factor;
};

// For a tile's row r. `masks` is where FillMasks put the tile's.
template <class X, class Gx, Variant kVariant, class Call>
Residual<X, Gx, kVariant> ResidualOf(const Call& call, const Tile& tile, int64_t r,
                                     const float* masks) {
  return {call, tile.group, tile.first + r, masks + r * tile.stride};
}

}  // namespace
}  // namespace deepnorm::cpu
