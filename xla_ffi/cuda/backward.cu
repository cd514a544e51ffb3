// dbeta and dgamma are summed without atomics: each block adds up one slab of a group's rows, and
// AddSlabs then adds the slabs in a fixed order.
#include "cuda/backward_wide.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/gradients.cuh"
#include "cuda/launch.h"

namespace deepnorm::cuda {
namespace {

// No float32 sum in a register takes more rows than this.
constexpr int kRowsPerFlush = 64;

// Adds up the block's teams, in order, into `to`, and clears their registers.
template <int N>
__device__ void Flush(Team team, Pack<N> (&sums)[kPacksOnChip<N>], int width, bool first,
                      float* to) {
  constexpr int kEach = kPacksOnChip<N> * N;
  __shared__ float staged[kMaxBlock * kEach];
  const int stride = team.size * kEach;
#pragma unroll
  for (int k = 0; k < kPacksOnChip<N>; ++k) {
    for (int i = 0; i < N; ++i) staged[team.index() * stride + team.column<N>(k) + i] = sums[k][i];
    sums[k] = {};
  }
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    double total = first ? 0 : to[column];
#pragma unroll 1
    for (int index = 0; index < team.per_block(); ++index) total += staged[index * stride + column];
    to[column] = static_cast<float>(total);
  }
  __syncthreads();
}

// Persistent: a thread keeps its columns from row to row, so their sums stay in its registers.
template <class R>
__global__ void __launch_bounds__(kMaxBlock, 1)
    BackwardOnChip(Backward call, Team team, Workspace sums) {
  constexpr int N = R::N, kPacks = kPacksOnChip<N>;
  const int width = static_cast<int>(call.width);
  const int64_t step = sums.slabs * team.per_block();
  for (int64_t slab = blockIdx.x; slab < call.groups * sums.slabs; slab += gridDim.x) {
    const int64_t group = slab / sums.slabs;
    Pack<N> dbeta[kPacks] = {}, dgamma[kPacks] = {};
    int64_t done = 0;
    for (int64_t first = slab % sums.slabs * team.per_block(); first < call.rows; first += step) {
      const bool active = first + team.index() < call.rows;
      const R row(call, group, active ? first + team.index() : first);

      Pack<N> n[kPacks], t[kPacks];
      float totals[2] = {};
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const bool inside = active && team.column<N>(k) < width;
        const typename R::Terms terms = row.LoadTerms(inside ? team.column<N>(k) : 0);
        for (int i = 0; i < N; ++i) {
          const float dy = inside ? terms.dy[i] : 0;
          n[k][i] = inside ? terms.n[i] : 0;
          t[k][i] = inside ? terms.t[i] : 0;
          dbeta[k][i] += dy;
          dgamma[k][i] = fmaf(dy, n[k][i], dgamma[k][i]);
          totals[0] += t[k][i];
          totals[1] = fmaf(t[k][i], n[k][i], totals[1]);
        }
      }
      team.Sum(totals);

      const float mean_t = totals[0] / width, mean_tn = totals[1] / width;
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const int column = team.column<N>(k);
        if (active && column < width) row.StoreGradients(column, n[k], t[k], mean_t, mean_tn);
      }

      if (++done % kRowsPerFlush == 0 || first + step >= call.rows) {
        Flush(team, dbeta, width, done <= kRowsPerFlush, SlabSums(call, sums, slab, 0));
        Flush(team, dgamma, width, done <= kRowsPerFlush, SlabSums(call, sums, slab, 1));
      }
    }
  }
}

// A block takes 32 columns of one group's dbeta or dgamma, and its warps share the slabs.
__global__ void __launch_bounds__(kMaxBlock) AddSlabs(Backward call, Workspace sums) {
  constexpr int kWarps = kMaxBlock / kWarp;
  __shared__ double totals[kWarps][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t tiles = CeilDiv(call.width, kWarp);
  for (int64_t item = blockIdx.x; item < call.groups * 2 * tiles; item += gridDim.x) {
    const int64_t group = item / tiles / 2, column = item % tiles * kWarp + lane;
    const int which = item / tiles % 2;
    double total = 0;
    for (int64_t slab = warp; slab < sums.slabs && column < call.width; slab += kWarps) {
      total += SlabSums(call, sums, group * sums.slabs + slab, which)[column];
    }
    totals[warp][lane] = total;
    __syncthreads();
    if (warp == 0 && column < call.width) {
      for (int other = 1; other < kWarps; ++other) total += totals[other][lane];
      SlabSums(call, {nullptr, 1}, group, which)[column] = static_cast<float>(total);
    }
    __syncthreads();
  }
}

template <class R>
void LaunchTyped(const Backward& call, Workspace sums, cudaStream_t stream) {
  const Geometry<R::N> geometry(call.width);
  // As many slabs as fill the device once, if there is room for them and each gets a row.
  const auto use_slabs = [&](auto kernel, int threads, int64_t blocks_each) {
    const int64_t wanted = ResidentBlocks(kernel, threads) / (call.groups * blocks_each);
    const int64_t useful = CeilDiv(call.rows, geometry.rows_per_block());
    sums.slabs = std::max<int64_t>(1, std::min({sums.slabs, wanted, useful}));
    return call.groups * sums.slabs * blocks_each;
  };
  if (geometry.on_chip) {
    const int64_t items = use_slabs(BackwardOnChip<R>, geometry.threads, 1);
    LaunchKernel(BackwardOnChip<R>, items, geometry.threads, stream, call, geometry.team, sums);
  } else {
    const int64_t tiles = CeilDiv(call.width, kMinBlock * R::N);
    const int64_t items = use_slabs(BackwardWideColumns<R>, kMinBlock, tiles);
    LaunchKernel(BackwardWideRows<R>, call.groups * call.rows, kMaxBlock, stream, call);
    LaunchKernel(BackwardWideColumns<R>, items, kMinBlock, stream, call, sums);
  }
  if (sums.slabs > 1) {
    const int64_t items = call.groups * 2 * CeilDiv(call.width, kWarp);
    LaunchKernel(AddSlabs, items, kMaxBlock, stream, call, sums);
  }
}

}  // namespace

void Launch(const Backward& call, Workspace workspace, cudaStream_t stream) {
  WithPacks(call, {call.dy, call.x, call.gx, call.y, call.gamma, call.beta, call.dx, call.dgx},
            [&](auto x, auto gx, auto n) {
              using X = decltype(x);
              using Gx = decltype(gx);
              constexpr int N = decltype(n)::value;
              if (call.y) return LaunchTyped<Row<X, Gx, N, true>>(call, workspace, stream);
              return LaunchTyped<Row<X, Gx, N, false>>(call, workspace, stream);
            });
}

}  // namespace deepnorm::cuda
