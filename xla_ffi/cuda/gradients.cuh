// What the backward's kernels share.
#pragma once

#include <cmath>
#include <type_traits>

#include "cuda/launch.h"
#include "cuda/rows.cuh"

namespace deepnorm::cuda {
namespace {

template <class X>
constexpr DType kDType = std::is_same_v<X, float>    ? DType::kF32
                         : std::is_same_v<X, __half> ? DType::kF16
                                                     : DType::kBF16;

// One row's arithmetic, for either source of n.
template <class X, class Gx, int kN, bool kFromOutput>
class Row {
 public:
  static constexpr int N = kN;

  __device__ Row(const Backward& call, int64_t group, int64_t index)
      : call_(call),
        offset_((group * call.rows + index) * call.width),
        parameters_(group * call.width),
        mean_(kFromOutput ? 0 : __ldg(call.mean + group * call.rows + index)),
        rstd_(__ldg(call.rstd + group * call.rows + index)) {}

  struct Terms {
    Pack<N> dy, n, t;
  };

  __device__ Terms LoadTerms(int64_t column) const {
    const Pack<N> gamma = Load<float, N>(call_.gamma, parameters_ + column);
    Terms terms;
    terms.dy = Load<X, N>(call_.dy, offset_ + column);
    for (int i = 0; i < N; ++i) terms.t[i] = __fmul_rn(terms.dy[i], gamma[i]);
    if constexpr (kFromOutput) {
      const Pack<N> y = Load<X, N>(call_.y, offset_ + column);
      const Pack<N> beta = Load<float, N>(call_.beta, parameters_ + column);
      constexpr Erased kLimit = kErased[static_cast<int>(kDType<X>)];
      for (int i = 0; i < N; ++i) {
        const bool lost =
            fabsf(gamma[i]) < fmaxf(kLimit.relative * fabsf(beta[i]), kLimit.absolute);
        terms.n[i] = lost ? 0 : __fdividef(y[i] - beta[i], gamma[i]);
      }
    } else {
      const Pack<N> h = LoadResidualSum<X, Gx, N>(call_, offset_ + column);
      for (int i = 0; i < N; ++i) terms.n[i] = (h[i] - mean_) * rstd_;
    }
    return terms;
  }

  __device__ void StoreGradients(int64_t column, const Pack<N>& n, const Pack<N>& t, float mean_t,
                                 float mean_tn) const {
    Pack<N> dgx, dx;
    for (int i = 0; i < N; ++i) {
      dgx[i] = fmaf(-n[i], mean_tn, t[i] - mean_t) * rstd_;
      dx[i] = call_.alpha * dgx[i];
    }
    Store<X>(call_.dx, offset_ + column, dx);
    Store<Gx>(call_.dgx, offset_ + column, dgx);
  }

 private:
  const Backward& call_;
  int64_t offset_, parameters_;
  float mean_, rstd_;
};

// Where a slab's sums go: dbeta's for `which` 0, and dgamma's for 1.
__device__ float* SlabSums(const Backward& call, Workspace sums, int64_t slab, int which) {
  if (sums.slabs == 1) return (which == 0 ? call.dbeta : call.dgamma) + slab * call.width;
  return sums.data + (2 * slab + which) * call.width;
}

}  // namespace
}  // namespace deepnorm::cuda
