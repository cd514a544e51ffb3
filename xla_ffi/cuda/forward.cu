#include <cfloat>
#include <cmath>

#include "cuda/dispatch.cuh"
#include "cuda/launch.h"
#include "cuda/residual.cuh"
#include "cuda/sums.cuh"

namespace deepnorm::cuda {
namespace {

struct Plan : Forward {
  Geometry geometry;
  float per_element;
  bool has_extras;
  int rows_ahead;  // The distance to the row that a team prefetches, or 0 for none.
};

struct Statistics {
  float mean, rstd;
};

// Centring on a first mean avoids cancellation; mean(c) then corrects that mean's rounding.
template <class Format>
__device__ void AddCentred(const Share<Format>& share, int k, const Pack& h, float centre,
                           float (&sums)[2]) {
  for (int i = 0; i < kPack; ++i) {
    if (!share.Has(k, i)) continue;
    const float c = h[i] - centre;
    sums[0] += c;
    sums[1] = fmaf(c, c, sums[1]);
  }
}

// The first mean, from the row's sum. See `Forward::overflow_gives_zero`.
__device__ float Centre(const Plan& call, float sum) {
  const bool is_zero = call.rms || (call.overflow_gives_zero && !(fabsf(sum) <= FLT_MAX));
  return is_zero ? 0 : sum * call.per_element;
}

__device__ Statistics Finish(const Plan& call, float centre, const float (&sums)[2]) {
  const float shift = call.rms ? 0 : sums[0] * call.per_element;
  const float square = sums[1] * call.per_element, variance = square - shift * shift;
  const float rstd = __frsqrt_rn((variance < 0 ? 0 : variance) + call.epsilon);
  const bool overflowed = square + call.epsilon > FLT_MAX;
  if (overflowed && call.overflow_gives_zero) return {0, 0};
  return {centre + shift, overflowed ? NAN : rstd};
}

__device__ void StoreStatistics(const Plan& call, int64_t row, Statistics statistics) {
  if (!call.rms) call.mean[row] = statistics.mean;
  call.rstd[row] = statistics.rstd;
}

template <class Format>
__device__ void StoreOutput(const Plan& call, const Share<Format>& share, int k, Pack h,
                            Statistics statistics) {
  const Pack gamma = share.LoadParameter(call.gamma, k), beta = share.LoadParameter(call.beta, k);
  for (int i = 0; i < kPack; ++i) {
    h[i] = fmaf((h[i] - statistics.mean) * statistics.rstd, gamma[i], beta[i]);
  }
  share.Store(call.y, share.y_type, k, h);
}

// A team reads one row, once, into registers. The card starts a block wherever another has ended,
// which keeps memory busier than a loop over a fixed share of the rows does.
template <class Format>
__global__ void __launch_bounds__(kMaxThreads) ForwardRows(const __grid_constant__ Plan call) {
  Member member(call.geometry.team.size);
  const int64_t rows = call.groups * call.rows, first = int64_t{blockIdx.x} * call.geometry.teams;
  const bool active = first + member.team < rows;
  const int64_t row = active ? first + member.team : first;
  int64_t group = 0;
  if (call.groups > 1) group = row / call.rows;  // 64-bit division is slow.
  const Span span{group, row, 0, active ? static_cast<int>(call.width) : 0};
  const Share<Format> share(call, span, call.geometry.team, member.lane);

  Stored x[kMaxPacks], gx[kMaxPacks] = {};
  if (call.gx) share.FetchAll(call.gx, share.gx_type, gx);
  share.FetchAll(call.x, share.x_type, x);
  const Residual residual(call, share);

  Pack h[kMaxPacks];
  float sum[1] = {};
  share.Fill(h, [&](int k) {
    Pack pack = share.Widen(x[k], share.x_type);
    if (call.gx) pack = residual.Sum(k, pack, gx[k]);
    if (call.h) share.Store(call.h, share.x_type, k, pack), pack = share.Rounded(pack);
    for (int i = 0; i < kPack; ++i) sum[0] += pack[i];
    return pack;
  });
  if (call.rows_ahead && row + call.rows_ahead < rows) {
    share.Prefetch(call.x, share.x_type, call.rows_ahead * call.width);
    if (call.gx) share.Prefetch(call.gx, share.gx_type, call.rows_ahead * call.width);
  }
  if (!call.rms) member.Sum(sum);

  const float centre = Centre(call, sum[0]);
  float sums[2] = {};
  share.ForEachPack([&](int k) { AddCentred(share, k, h[k], centre, sums); });
  member.Sum(sums);

  const Statistics statistics = Finish(call, centre, sums);
  if (active && member.lane == 0) StoreStatistics(call, row, statistics);
  share.ForEachPack([&](int k) { StoreOutput(call, share, k, h[k], statistics); });
}

// Any width: a block takes a row, and forms h for the mean, for the variance, and for y.
template <class Format>
__global__ void __launch_bounds__(kMaxThreads, 1) ForwardWide(const __grid_constant__ Plan call) {
  enum Pass { kMean, kVariance, kOutput };
  Member member(kMaxThreads);
  for (int64_t row = blockIdx.x; row < call.groups * call.rows; row += gridDim.x) {
    Statistics statistics{};
#pragma unroll 1
    for (int pass = call.rms ? kVariance : kMean; pass <= kOutput; ++pass) {
      float sums[2];
      SumWideRow<Format>(call, row, member, sums, [&](const auto& share, float (&terms)[2]) {
        const Stored gx = call.gx ? share.Fetch(call.gx, share.gx_type, 0) : Stored{};
        const Stored x = share.Fetch(call.x, share.x_type, 0);
        Pack h = share.Widen(x, share.x_type);
        if (call.gx) h = Residual(call, share).Sum(0, h, gx);
        if (call.h && pass == kOutput) share.Store(call.h, share.x_type, 0, h);
        if (call.h) h = share.Rounded(h);
        if (pass == kOutput) return StoreOutput(call, share, 0, h, statistics);
        AddCentred(share, 0, h, statistics.mean, terms);
      });
      if (pass == kMean) statistics.mean = Centre(call, sums[0]);
      if (pass == kVariance) statistics = Finish(call, statistics.mean, sums);
    }
    if (threadIdx.x == 0) StoreStatistics(call, row, statistics);
  }
}

}  // namespace

void Launch(const Forward& call, cudaStream_t stream) {
  const Launcher launch{stream};
  const int64_t rows = call.groups * call.rows;
  const bool aligned = IsAligned(call, {call.x, call.gx, call.gamma, call.beta, call.y, call.h});
  Plan plan{call, {}, static_cast<float>(1.0 / call.width), !IsBare(call), 0};
  if (call.width > kMaxColumns) {
    const auto kernel = aligned ? ForwardWide<AnyDTypes<true>> : ForwardWide<AnyDTypes<false>>;
    return launch(kernel, launch.Capped(rows), kMaxThreads, kTotalsBytes, plan);
  }
  const Geometry geometry = plan.geometry = ForwardGeometry(call.width);
  WithFormat(call, aligned, [&](auto format) {
    const auto kernel = ForwardRows<decltype(format)>;
    const int resident = launch.card.resident.at({Address(kernel), geometry.threads()});
    const int row_bytes = call.width * (SizeOf(call.x_type) + (call.gx ? SizeOf(call.gx_type) : 0));
    plan.rows_ahead = RowsAhead(launch.device, resident * geometry.teams, row_bytes);
    // No card has the memory for more rows than a grid can take.
    launch(kernel, CeilDiv(rows, geometry.teams), geometry.threads(), kTotalsBytes, plan);
  });
}

std::set<const void*> ForwardKernels() {
  std::set kernels{Address(ForwardWide<AnyDTypes<true>>), Address(ForwardWide<AnyDTypes<false>>)};
  ForEachFormat([&](auto format) { kernels.insert(Address(ForwardRows<decltype(format)>)); });
  return kernels;
}

}  // namespace deepnorm::cuda
