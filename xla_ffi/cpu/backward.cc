// The backward, in two passes over a row: its sums, and its gradients.
#include "cpu/gradients.h"
#include "cpu/kernels.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

struct Scratch {
  Scratch(const Backward& call, float* memory)
      : masks(memory),
        inverse_gamma(masks + MaskFloats(call)),
        n(inverse_gamma + LineFloats(call.width)),
        t(n + LineFloats(call.width)),
        totals(reinterpret_cast<double*>(t + LineFloats(call.width))) {}
  float *masks, *inverse_gamma, *n, *t;
  double* totals;
};

// Writes dx and dgx, and overwrites the sums with these rows' own.
template <class X, class Gx>
__attribute__((flatten)) void BackwardBlock(const Backward& call, RowRange rows, Scratch scratch,
                                            ColumnSums sums) {
  const int64_t width = call.width, group = rows.group;
  const double per_element = 1.0 / width;
  const Tiling tile(width);
  const float* gamma = Row<float>(call.gamma, group, width);
  const bool bare = IsBare(call);
  const bool streamed = ShouldStream<X>(call, 5, call.dx) && ShouldStream<Gx>(call, 5, call.dgx);
  for (float* sum : sums.to) Clear(sum, 0, width);
  float *dbeta = sums.to[kDbeta], *dgamma = sums.to[kDgamma], *dalphas = sums.to[kDalphas];
  float *dbias = sums.to[kDbias], *dscale = sums.to[kDscale];

  for (int64_t first = rows.begin; first < rows.end; first += tile.rows) {
    const int64_t count = Min(tile.rows, rows.end - first);
    float mean_t[kMaxTileRows], mean_tn[kMaxTileRows];

    for (int64_t r = 0; r < count && call.block.row_keys; ++r) {
      FillMask(call, first + r, scratch.masks + r * tile.stride);
    }

    for (int64_t r = 0; r < count; ++r) {
      const int64_t row = first + r, at = r * tile.stride;
      const X* dy_row = Row<X>(call.dy, row, width);
      const auto prefetch_dy = Prefetcher<X>(call, call.dy, row + tile.rows);
      float *n_row = scratch.n + at, *t_row = scratch.t + at;
      const auto sum_along = [=](auto normalised) {
        return SumAlongRow(width, [=](int64_t i, auto lanes, Floats& sum_t, Floats& sum_tn) {
          const Floats n = ZeroPastEnd(normalised(i, lanes), lanes);
          const Floats dy = Load(dy_row + i, lanes), t = dy * Load(gamma + i, lanes);
          Store(n_row + i, n);
          Store(t_row + i, t);
          Add(dbeta, i, lanes, dy);
          AddProduct(dgamma, i, lanes, dy, n);
          prefetch_dy(i);
          sum_t += t;
          sum_tn = MulAdd(t, n, sum_tn);
        });
      };
      const auto inverse = [=](int64_t i, auto) { return Load(scratch.inverse_gamma + i); };
      const Sums along =
          call.y
              ? sum_along(NormalisedFromOutput<X>(call, group, row, inverse))
              : WithResidual<X, Gx>(call, bare, group, row, scratch.masks + at, [&](auto residual) {
                  return sum_along(NormalisedFromInputs(call, row, residual));
                });
      mean_t[r] = static_cast<float>(along.first * per_element);
      mean_tn[r] = static_cast<float>(along.second * per_element);
    }

    for (int64_t r = 0; r < count; ++r) {
      const int64_t row = first + r, at = r * tile.stride;
      const float *n_row = scratch.n + at, *t_row = scratch.t + at;
      X* dx = Row<X>(call.dx, row, width);
      Gx* dgx = Row<Gx>(call.dgx, row, width);
      const float rstd = call.rstd[row], offset = mean_t[r];
      const Floats slope = Splat(-mean_tn[r]);
      const auto prefetch_x = Prefetcher<X>(call, call.y ? call.y : call.x, row + tile.rows);
      const auto prefetch_gx = Prefetcher<Gx>(call, call.gx, row + tile.rows);
      WithResidual<X, Gx>(call, bare, group, row, scratch.masks + at, [=](auto residual) {
        ForEachVector(width, streamed, [=](int64_t i, auto lanes) {
          prefetch_x(i), prefetch_gx(i);
          const Floats dh = MulAdd(Load(n_row + i), slope, Load(t_row + i) - offset) * rstd;
          const Floats amplified = residual.Amplify(dh);
          const Floats dbranch = residual.Drop(residual.Scale(amplified, i, lanes), i);
          Store(dx + i, dh * residual.Alpha(i, lanes), lanes);
          Store(dgx + i, dbranch, lanes);
          if (residual.kIsBare) return;
          Add(dbias, i, lanes, dbranch);
          if (dalphas) AddProduct(dalphas, i, lanes, dh, Load(residual.x + i, lanes));
          if (dscale)
            AddProduct(dscale, i, lanes, amplified, residual.Drop(residual.Biased(i, lanes), i));
        });
      });
    }
  }
}

template <class X, class Gx>
void BackwardRows(const Backward& call, RowRange rows, Scratch scratch, ColumnSums sums) {
  if (rows.end - rows.begin <= kRowsPerBlock)
    return BackwardBlock<X, Gx>(call, rows, scratch, sums);
  const int64_t width = call.width;
  const auto for_each_sum = [&](auto f) {
    double* total = scratch.totals;
    for (float* sum : sums.to) {
      if (!sum) continue;
      for (int64_t i = 0; i < width; ++i) f(total[i], sum[i]);
      total += width;
    }
  };
  for_each_sum([](double& total, float&) { total = 0; });
  for (int64_t first = rows.begin; first < rows.end; first += kRowsPerBlock) {
    const RowRange block{rows.group, first, Min(first + kRowsPerBlock, rows.end)};
    BackwardBlock<X, Gx>(call, block, scratch, sums);
    for_each_sum([](double& total, float& sum) { total += sum; });
  }
  for_each_sum([](double& total, float& sum) { sum = static_cast<float>(total); });
}

}  // namespace

void RunBackward(const Backward& call, RowRange rows, float* memory, ColumnSums sums) {
  const Scratch scratch(call, memory);
  if (call.y) {
    const auto inverse = InverseGamma(call, rows.group);
    ForEachVector(call.width, false, [=](int64_t i, auto lanes) {
      Store(scratch.inverse_gamma + i, inverse(i, lanes));
    });
  }
  WithElementTypes<BF16, F16>(call, [&](auto x, auto gx) {
    BackwardRows<decltype(x), decltype(gx)>(call, rows, scratch, sums);
  });
  Fence();
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
