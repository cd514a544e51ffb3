#include <cfloat>
#include <cmath>

#include "cuda/dispatch.cuh"
#include "cuda/launch.h"

namespace deepnorm::cuda {
namespace {

struct Statistics {
  float mean, rstd;
};

// Centring on a first mean avoids cancellation; mean(c) then corrects that mean's rounding.
template <int N>
__device__ void AddCentred(const Pack<N>& h, float centre, bool inside, float (&sums)[2]) {
  for (int i = 0; i < N; ++i) {
    const float c = inside ? h[i] - centre : 0;
    sums[0] += c;
    sums[1] = fmaf(c, c, sums[1]);
  }
}

__device__ Statistics Finish(const Forward& call, float centre, const float (&sums)[2]) {
  const float shift = sums[0] / call.width;
  const float variance = sums[1] / call.width - shift * shift;
  const float spread = (variance < 0 ? 0 : variance) + call.epsilon;
  // An overflowed variance would give rstd = 0 and a finite, wrong y.
  return {centre + shift, spread <= FLT_MAX ? 1 / sqrtf(spread) : NAN};
}

// The offset of a row's gamma and beta. 64-bit division is slow, and one group is usual.
__device__ int64_t ParameterOffset(const Forward& call, int64_t row) {
  return call.groups == 1 ? 0 : row / call.rows * call.width;
}

template <class X, int N>
__device__ void StoreOutput(const Forward& call, int64_t offset, int64_t parameter_offset,
                            Pack<N> h, Statistics statistics) {
  const Pack<N> gamma = Load<float, N>(call.gamma, parameter_offset);
  const Pack<N> beta = Load<float, N>(call.beta, parameter_offset);
  for (int i = 0; i < N; ++i) {
    h[i] = fmaf((h[i] - statistics.mean) * statistics.rstd, gamma[i], beta[i]);
  }
  Store<X>(call.y, offset, h);
}

// A team reads its row once, into registers. Threads past the last row or column read a valid
// element instead of branching, so that all loads are in flight together.
template <class X, class Gx, int N>
__global__ void __launch_bounds__(kMaxBlock, 2) ForwardOnChip(Forward call, Team team) {
  constexpr int kPacks = kPacksOnChip<N>;
  const int width = static_cast<int>(call.width);
  const int64_t rows = call.groups * call.rows, step = int64_t{gridDim.x} * team.per_block();
  for (int64_t first = int64_t{blockIdx.x} * team.per_block(); first < rows; first += step) {
    const bool active = first + team.index() < rows;
    const int64_t row = active ? first + team.index() : first, offset = row * width;

    Pack<N> h[kPacks];
    float sum[1] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int column = team.column<N>(k);
      h[k] = LoadResidualSum<X, Gx, N>(call, offset + (column < width ? column : 0));
      for (int i = 0; i < N; ++i) sum[0] += column < width ? h[k][i] : 0;
    }
    team.Sum(sum);

    const float centre = sum[0] / width;
    float sums[2] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) AddCentred(h[k], centre, team.column<N>(k) < width, sums);
    team.Sum(sums);
    if (!active) continue;

    const Statistics statistics = Finish(call, centre, sums);
    if (team.lane() == 0) call.mean[row] = statistics.mean, call.rstd[row] = statistics.rstd;
    const int64_t parameters = ParameterOffset(call, row);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int column = team.column<N>(k);
      if (column < width)
        StoreOutput<X>(call, offset + column, parameters + column, h[k], statistics);
    }
  }
}

// Any width: a block takes a row, and reads it in each of three passes.
template <class X, class Gx, int N>
__global__ void __launch_bounds__(kMaxBlock, 1) ForwardWide(Forward call) {
  for (int64_t row = blockIdx.x; row < call.groups * call.rows; row += gridDim.x) {
    const int64_t offset = row * call.width, parameters = ParameterOffset(call, row);
    const auto load = [&](int64_t column) {
      return LoadResidualSum<X, Gx, N>(call, offset + column);
    };
    float sum[1], sums[2];
    SumWideRow<N>(call.width, sum, [&](int64_t column, float (&terms)[1]) {
      const Pack<N> h = load(column);
      for (int i = 0; i < N; ++i) terms[0] += h[i];
    });
    const float centre = sum[0] / call.width;
    SumWideRow<N>(call.width, sums, [&](int64_t column, float (&terms)[2]) {
      AddCentred(load(column), centre, true, terms);
    });
    const Statistics statistics = Finish(call, centre, sums);
    if (threadIdx.x == 0) call.mean[row] = statistics.mean, call.rstd[row] = statistics.rstd;
    for (int64_t column = threadIdx.x * N; column < call.width; column += kMaxBlock * N) {
      StoreOutput<X>(call, offset + column, parameters + column, load(column), statistics);
    }
  }
}

template <class X, class Gx, int N>
void LaunchTyped(const Forward& call, cudaStream_t stream) {
  const Geometry<N> geometry(call.width);
  const int64_t items = CeilDiv(call.groups * call.rows, geometry.rows_per_block());
  if (geometry.on_chip) {
    LaunchKernel(ForwardOnChip<X, Gx, N>, items, geometry.threads, stream, call, geometry.team);
  } else {
    LaunchKernel(ForwardWide<X, Gx, N>, items, kMaxBlock, stream, call);
  }
}

}  // namespace

void Launch(const Forward& call, cudaStream_t stream) {
  WithPacks(call, {call.x, call.gx, call.gamma, call.beta, call.y}, [&](auto x, auto gx, auto n) {
    LaunchTyped<decltype(x), decltype(gx), decltype(n)::value>(call, stream);
  });
}

}  // namespace deepnorm::cuda
