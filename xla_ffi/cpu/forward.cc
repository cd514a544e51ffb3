// The forward, in three passes over a row: h, its statistics, and y.
#include <cfloat>

#include "cpu/kernels.h"
#include "cpu/residual.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

template <class X, class Gx>
__attribute__((flatten)) void ForwardRows(const Forward& call, RowRange rows, float* masks) {
  const int64_t width = call.width;
  const double per_element = 1.0 / width;
  const Tiling tile(width);
  const bool bare = IsBare(call);
  float* scratch = masks + MaskFloats(call);
  const float* gamma = Row<float>(call.gamma, rows.group, width);
  const float* beta = Row<float>(call.beta, rows.group, width);
  const bool streamed = ShouldStream<X>(call, 3, call.y);

  for (int64_t first = rows.begin; first < rows.end; first += tile.rows) {
    const int64_t count = Min(tile.rows, rows.end - first);
    float *mean = call.mean + first, *rstd = call.rstd + first;

    for (int64_t r = 0; r < count; ++r) {
      float* h = scratch + r * tile.stride;
      if (call.block.row_keys) FillMask(call, first + r, masks);
      const Sums sums =
          WithResidual<X, Gx>(call, bare, rows.group, first + r, masks, [=](auto residual) {
            return SumAlongRow(width, [=](int64_t i, auto lanes, Floats& sum, Floats&) {
              const Floats value = residual(i, lanes);
              Store(h + i, value);
              sum += value;
            });
          });
      mean[r] = static_cast<float>(sums.first * per_element);
    }

    // Centring on the first mean avoids cancellation; mean(c) then corrects that mean's rounding.
    for (int64_t r = 0; r < count; ++r) {
      const float* h = scratch + r * tile.stride;
      const float centre = mean[r];
      const auto prefetch_x = Prefetcher<X>(call, call.x, first + r + tile.rows);
      const Sums sums = SumAlongRow(width, [=](int64_t i, auto lanes, Floats& sum, Floats& square) {
        const Floats c = ZeroPastEnd(Load(h + i) - centre, lanes);
        prefetch_x(i);
        sum += c;
        square = MulAdd(c, c, square);
      });
      const double shift = sums.first * per_element;
      const double variance = sums.second * per_element - shift * shift;
      const float spread = static_cast<float>(variance < 0 ? 0 : variance) + call.epsilon;
      mean[r] = static_cast<float>(centre + shift);
      // An overflowed variance would give rstd = 0 and a finite, wrong y.
      rstd[r] = spread <= FLT_MAX ? 1 / __builtin_sqrtf(spread) : __builtin_nanf("");
    }

    for (int64_t r = 0; r < count; ++r) {
      const float* h = scratch + r * tile.stride;
      X* y = Row<X>(call.y, first + r, width);
      const float row_mean = mean[r], row_rstd = rstd[r];
      const auto prefetch_gx = Prefetcher<Gx>(call, call.gx, first + r + tile.rows);
      ForEachVector(width, streamed, [=](int64_t i, auto lanes) {
        prefetch_gx(i);
        const Floats n = (Load(h + i) - row_mean) * row_rstd;
        Store(y + i, MulAdd(n, Load(gamma + i, lanes), Load(beta + i, lanes)), lanes);
      });
    }
  }
}

}  // namespace

void RunForward(const Forward& call, RowRange rows, float* scratch) {
  WithElementTypes<BF16, F16>(
      call, [&](auto x, auto gx) { ForwardRows<decltype(x), decltype(gx)>(call, rows, scratch); });
  Fence();
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
