// h = alpha*x + branch for one thread's share of a row, rounded the same way in every kernel.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/rows.cuh"

namespace deepnorm::cuda {

// The compiler may not fuse these products into a later sum, as it might in one kernel only.
__device__ inline Pack operator*(Pack a, const Pack& b) {
  for (int i = 0; i < kPack; ++i) a[i] = __fmul_rn(a[i], b[i]);
  return a;
}

__device__ inline Pack operator*(Pack a, float b) {
  for (int i = 0; i < kPack; ++i) a[i] = __fmul_rn(a[i], b);
  return a;
}

__device__ inline Pack operator+(Pack a, const Pack& b) {
  for (int i = 0; i < kPack; ++i) a[i] += b[i];
  return a;
}

// Each option is a branch that the whole grid takes the same way, once for a pack.
template <class Format>
class Residual {
 public:
  __device__ Residual(const Call& call, const Share<Format>& share)
      : call_(call), share_(share), mask_(call.extras, share) {}

  // The branch, but for its scale.
  __device__ Pack Unscaled(int k, Pack gx) const {
    if (call_.extras.bias) gx = gx + share_.LoadParameter(call_.extras.bias, k);
    return Dropped(k, gx);
  }

  __device__ Pack Sum(int k, const Stored& stored_x, const Stored& stored_gx) const {
    Pack h = Unscaled(k, share_.Widen(stored_gx, share_.gx_type));
    const Pack x = share_.Widen(stored_x, share_.x_type);
    if (has_factors()) {
      const Pack alphas = Factor(call_.extras.alphas, k, call_.alpha);
      h = h * Factor(call_.extras.scale, k, 1);
      for (int i = 0; i < kPack; ++i) h[i] = fmaf(alphas[i], x[i], h[i]);
    } else {
      for (int i = 0; i < kPack; ++i) h[i] = fmaf(call_.alpha, x[i], h[i]);
    }
    return h;
  }

  struct Gradients {
    Pack dx, dgx;
  };

  __device__ Gradients Split(int k, const Pack& dh) const {
    if (!has_factors()) return {dh * call_.alpha, Dropped(k, dh)};
    return {dh * Factor(call_.extras.alphas, k, call_.alpha),
            Dropped(k, dh * Factor(call_.extras.scale, k, 1))};
  }

 private:
  __device__ Pack Dropped(int k, Pack pack) const {
    if (call_.extras.row_keys) mask_.Apply(k, pack);
    return pack * call_.extras.gain;
  }

  // Most calls have neither. One branch skips both, where two would be compiled to predicates.
  __device__ bool has_factors() const { return call_.extras.alphas || call_.extras.scale; }

  __device__ Pack Factor(const float* vector, int k, float otherwise) const {
    if (vector) return share_.LoadParameter(vector, k);
    Pack pack;
    for (int i = 0; i < kPack; ++i) pack[i] = otherwise;
    return pack;
  }

  const Call& call_;
  const Share<Format>& share_;
  Mask mask_;
};

}  // namespace deepnorm::cuda
