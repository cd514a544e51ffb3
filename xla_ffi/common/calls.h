// What every backend is asked to compute: pointers and sizes, with no XLA or Python in sight.
#pragma once

#include <cstdint>

namespace deepnorm {

enum class DType { kF32, kBF16, kF16 };

constexpr int64_t SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

// What h has beyond alpha*x + gx. Each array may be null.
//
//   h = alphas*x + dropout(gx + bias)*scale*factor
struct Extras {
  enum Kind : unsigned { kAlphas = 1, kBias = 2, kScale = 4, kDropout = 8, kFactor = 16 };

  const float *alphas = nullptr, *bias = nullptr, *scale = nullptr;  // Shaped as parameters.
  // [groups, rows, 3]: a key's two words, and the row's number. An element is dropped if its 16
  // random bits are below the threshold, which is from 1 to 65536. _op/dropout.py has the bits.
  const uint32_t* row_keys = nullptr;
  int32_t threshold = 0;
  float factor = 1;
};

// The decoders in buffers.cc decide a call's kind, from the buffers that it has.
enum class CallKind : uint8_t {
  // h is formed from x and gx, in the forward and again in the backward.
  kBranch,
  // h is the one input, and has no extras. A backward gets it as `h`, and its gradient is `dgx`.
  kNoBranch,
  // The forward stores h, and y is the norm of h as stored. The backward reads it, and may get dh.
  kReturnedSum,
  // Only a backward, which recovers the normalised row from y and beta.
  kSavedOutput,
};

// Activations are [groups, rows, width], parameters [groups, width] and statistics [groups, rows].
// All are dense, and no size is zero.
struct Call {
  int64_t groups, rows, width;
  DType x_type;          // Also of h, dx and dh.
  DType gx_type;         // Also of dgx. It is x's if there is no branch.
  DType y_type;          // Also of dy.
  DType parameter_type;  // Of gamma and beta; their gradients are float32.
  float alpha;           // Unless the extras have alphas.
  bool rms = false;      // The norm subtracts no mean, and `mean` is null.
  CallKind kind = CallKind::kBranch;
  Extras extras{};
};

struct Forward : Call {
  float epsilon;
  // A row whose squares overflow has an rstd of NaN, because 0 would give a finite, wrong y. With
  // this, its mean and rstd are 0, so y is beta, as it is in a model's own formula. A first mean
  // that is not finite then counts as 0, so that only a NaN in the row makes its squares NaN.
  bool overflow_gives_zero = false;
  const void *x, *gx, *gamma, *beta;  // With no branch, gx is null and alpha is 1.
  void* y;
  float *mean, *rstd;
  void* h = nullptr;  // A returned sum.
};

// dx and each sum are null if they are not wanted. In any kind, dalphas needs x, and dscale gx.
struct Backward : Call {
  const void *dy, *x, *gx, *y, *gamma, *beta;
  const float *mean, *rstd;
  void *dx, *dgx;
  float *dbeta, *dgamma, *dalphas, *dbias, *dscale;
  const void *h = nullptr, *dh = nullptr;
};

// A backward's sums over rows.
enum Sum { kDbeta, kDgamma, kDalphas, kDbias, kDscale, kSums };

// These functions are static because the CPU's kernels are compiled for several instruction sets,
// and the linker must not swap the copies.

// The array from which a backward rebuilds the normalised row n. With kBranch, gx joins it.
static inline const void* StreamOf(const Backward& call) {
  if (call.kind == CallKind::kSavedOutput) return call.y;
  return call.kind == CallKind::kBranch ? call.x : call.h;
}

// The extras that a call uses, as a set of `Extras::Kind`.
static inline unsigned ExtrasInUse(const Call& call) {
  // This names every field, so a new one does not compile until it has been added here.
  const auto& [alphas, bias, scale, row_keys, threshold, factor] = call.extras;
  unsigned used = 0;
  if (alphas) used |= Extras::kAlphas;
  if (bias) used |= Extras::kBias;
  if (scale) used |= Extras::kScale;
  if (row_keys || threshold) used |= Extras::kDropout;
  if (factor != 1) used |= Extras::kFactor;
  return used;
}

// A backward also uses each extra whose gradient it gives.
static inline unsigned ExtrasInUse(const Backward& call) {
  static_assert(kSums == 5, "a new sum must be added here");
  unsigned used = ExtrasInUse(static_cast<const Call&>(call));
  if (call.dalphas) used |= Extras::kAlphas;
  if (call.dbias) used |= Extras::kBias;
  if (call.dscale) used |= Extras::kScale;
  return used;
}

// Whether a call uses no extras but the allowed ones.
template <class AnyCall>
static inline bool IsBare(const AnyCall& call, unsigned allowed = 0) {
  return (ExtrasInUse(call) & ~allowed) == 0;
}

// Recovering n from y: where abs(gamma) < max(relative * abs(beta), absolute), rounding y can move
// n by more than 1, and n is taken as 0. `_erased` in _op/formulas.py is the same rule.
struct Erased {
  float relative, absolute;
};

// By y's DType. Subnormals are flushed, but float16's are normal numbers in float32.
constexpr Erased kErased[] = {{0x1p-24f, 0x1p-126f}, {0x1p-8f, 0x1p-126f}, {0x1p-11f, 0x1p-25f}};

// Calls f(X{}, Gx{}, Y{}) with the element types that our own kernels are compiled for: one for
// all, or a float32 x beside one 16-bit type.
template <class BF16, class F16, class F>
void WithElementTypes(const Call& call, F f) {
  const auto beside = [&](auto half) {
    if (call.x_type != DType::kF32) return f(half, half, half);
    if (call.y_type == DType::kF32) return f(float{}, half, float{});
    if (call.gx_type == DType::kF32) return f(float{}, float{}, half);
    return f(float{}, half, half);
  };
  if (call.gx_type == DType::kBF16 || call.y_type == DType::kBF16) return beside(BF16{});
  if (call.gx_type == DType::kF16 || call.y_type == DType::kF16) return beside(F16{});
  return f(float{}, float{}, float{});
}

}  // namespace deepnorm
