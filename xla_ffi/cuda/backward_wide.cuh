// The backward of rows that are too wide for registers.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/gradients.cuh"

namespace deepnorm::cuda {
namespace {

// Any width, first half: a block takes a row, and reads it twice, for dx and dgx.
template <class R>
__global__ void __launch_bounds__(kMaxBlock, 1) BackwardWideRows(Backward call) {
  constexpr int N = R::N;
  for (int64_t index = blockIdx.x; index < call.groups * call.rows; index += gridDim.x) {
    const R row(call, index / call.rows, index % call.rows);
    float totals[2];
    SumWideRow<N>(call.width, totals, [&](int64_t column, float (&sums)[2]) {
      const typename R::Terms terms = row.LoadTerms(column);
      for (int i = 0; i < N; ++i) {
        sums[0] += terms.t[i];
        sums[1] = fmaf(terms.t[i], terms.n[i], sums[1]);
      }
    });
    const float mean_t = totals[0] / call.width, mean_tn = totals[1] / call.width;
    for (int64_t column = threadIdx.x * N; column < call.width; column += kMaxBlock * N) {
      const typename R::Terms terms = row.LoadTerms(column);
      row.StoreGradients(column, terms.n, terms.t, mean_t, mean_tn);
    }
  }
}

// Any width, second half: a thread takes one pack of columns down a slab, for dbeta and dgamma.
template <class R>
__global__ void __launch_bounds__(kMinBlock, 2) BackwardWideColumns(Backward call, Workspace sums) {
  constexpr int N = R::N;
  const int64_t tiles = CeilDiv(call.width, kMinBlock * N);
  for (int64_t item = blockIdx.x; item < call.groups * sums.slabs * tiles; item += gridDim.x) {
    const int64_t slab = item / tiles, column = (item % tiles * kMinBlock + threadIdx.x) * N;
    if (column >= call.width) continue;
    double dbeta[N] = {}, dgamma[N] = {};
    for (int64_t index = slab % sums.slabs; index < call.rows; index += sums.slabs) {
      const typename R::Terms terms = R(call, slab / sums.slabs, index).LoadTerms(column);
      for (int i = 0; i < N; ++i) dbeta[i] += terms.dy[i], dgamma[i] += terms.dy[i] * terms.n[i];
    }
    for (int i = 0; i < N; ++i) {
      SlabSums(call, sums, slab, 0)[column + i] = static_cast<float>(dbeta[i]);
      SlabSums(call, sums, slab, 1)[column + i] = static_cast<float>(dgamma[i]);
    }
  }
}

}  // namespace
}  // namespace deepnorm::cuda
