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

// Each option is a branch that the whole grid takes the same way, once for a pack. A backward that
// is compiled without them is at most 4% quicker on an H100, and would be nine more kernels.
template <class Format, class Plan>
class Residual {
 public:
  __device__ Residual(const Plan& call, const Share<Format>& share, RowKey key)
      : call_(call), share_(share), mask_(call.extras, share, key) {}
  __device__ Residual(const Plan& call, const Share<Format>& share)
      : Residual(call, share, {call.extras, share.span.row}) {}

  // The branch, but for its scale.
  __device__ Pack Unscaled(int k, Pack gx) const {
    if (call_.extras.bias) gx = gx + share_.LoadParameter(call_.extras.bias, k);
    return Dropped(k, gx);
  }

  __device__ Pack Sum(int k, const Pack& x, const Stored& gx) const {
    Pack h = share_.Widen(gx, share_.gx_type);
    if (has_extras()) {
      h = Unscaled(k, h);
      if (call_.extras.scale) h = h * share_.LoadParameter(call_.extras.scale, k);
      if (call_.extras.alphas) {
        const Pack alphas = share_.LoadParameter(call_.extras.alphas, k);
        for (int i = 0; i < kPack; ++i) h[i] = fmaf(alphas[i], x[i], h[i]);
        return h;
      }
    }
    for (int i = 0; i < kPack; ++i) h[i] = fmaf(call_.alpha, x[i], h[i]);
    return h;
  }

  __device__ Pack Dx(int k, const Pack& dh) const {
    if (call_.extras.alphas) return dh * share_.LoadParameter(call_.extras.alphas, k);
    return dh * call_.alpha;
  }

  __device__ Pack Dgx(int k, Pack dh) const {
    if (has_extras()) {
      if (call_.extras.scale) dh = dh * share_.LoadParameter(call_.extras.scale, k);
      dh = Dropped(k, dh);
    }
    return dh;
  }

 private:
  __device__ Pack Dropped(int k, Pack pack) const {
    if (call_.extras.row_keys) mask_.Apply(k, pack);
    return pack * call_.extras.factor;
  }

  // One branch skips them all, where each of its own might be compiled to predicates.
  __device__ bool has_extras() const { return call_.has_extras; }

  const Plan& call_;
  const Share<Format>& share_;
  Mask mask_;
};

}  // namespace deepnorm::cuda
