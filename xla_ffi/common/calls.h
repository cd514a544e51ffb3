// What every backend is asked to compute: pointers and sizes, with no XLA or Python in sight.
#pragma once

#include <cstdint>

namespace deepnorm {

enum class DType { kF32, kBF16, kF16 };

constexpr int64_t SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

// Activations are [groups, rows, width], parameters [groups, width] and statistics [groups, rows].
// All are dense, and no size is zero.
struct Call {
  int64_t groups, rows, width;
  DType x_type;          // Also of y, dy and dx.
  DType gx_type;         // Also of dgx.
  DType parameter_type;  // Of gamma and beta; their gradients are float32.
  float alpha;
};

struct Forward : Call {
  float epsilon;
  const void *x, *gx, *gamma, *beta;
  void* y;
  float *mean, *rstd;
};

// The normalised row n comes from x, gx and mean or, where y is not null, from y and beta.
struct Backward : Call {
  const void *dy, *x, *gx, *y, *gamma, *beta;
  const float *mean, *rstd;
  void *dx, *dgx;
  float *dbeta, *dgamma;
};

// Recovering n from y: where abs(gamma) < max(relative * abs(beta), absolute), rounding y can move
// n by more than 1, and n is taken as 0. `_erased` in _rules/formulas.py is the same rule.
struct Erased {
  float relative, absolute;
};

// By y's DType. Subnormals are flushed, but float16's are normal numbers in float32.
constexpr Erased kErased[] = {{0x1p-24f, 0x1p-126f}, {0x1p-8f, 0x1p-126f}, {0x1p-11f, 0x1p-25f}};

// Calls f(X{}, Gx{}) with the element types that our own kernels are compiled for.
template <class BF16, class F16, class F>
void WithElementTypes(const Call& call, F f) {
  if (call.x_type == DType::kBF16) return f(BF16{}, BF16{});
  if (call.x_type == DType::kF16) return f(F16{}, F16{});
  if (call.gx_type == DType::kBF16) return f(float{}, BF16{});
  if (call.gx_type == DType::kF16) return f(float{}, F16{});
  return f(float{}, float{});
}

}  // namespace deepnorm
