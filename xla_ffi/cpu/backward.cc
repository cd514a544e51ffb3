// The backward, in two passes over a row: its sums, and its gradients.
#include "cpu/gradients.h"
#include "cpu/kernels.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

// Writes dx and dgx, and overwrites dbeta and dgamma with these rows' sums.
template <class X, class Gx, class Source>
__attribute__((flatten)) void BackwardBlock(const Backward& call, RowRange rows, Source source,
                                            float* scratch, float* dbeta, float* dgamma) {
  const int64_t width = call.width;
  const double per_element = 1.0 / width;
  const Tiling tile(width);
  const float alpha = call.alpha;
  const float* gamma = Row<float>(call.gamma, rows.group, width);
  const bool streamed = ShouldStream<X>(call, 5, call.dx) && ShouldStream<Gx>(call, 5, call.dgx);
  std::memset(dbeta, 0, width * sizeof(float));
  std::memset(dgamma, 0, width * sizeof(float));

  for (int64_t first = rows.begin; first < rows.end; first += tile.rows) {
    const int64_t count = Min(tile.rows, rows.end - first);
    float mean_t[kMaxTileRows], mean_tn[kMaxTileRows];

    for (int64_t r = 0; r < count; ++r) {
      const X* dy_row = Row<X>(call.dy, first + r, width);
      const auto normalised = source(first + r);
      const auto prefetch_dy = Prefetcher<X>(call, call.dy, first + r + tile.rows);
      float *n_row = scratch + r * tile.stride, *t_row = n_row + LineFloats(width);
      const Sums sums =
          SumAlongRow(width, [=](int64_t i, auto lanes, Floats& sum_t, Floats& sum_tn) {
            const Floats n = ZeroPastEnd(normalised(i, lanes), lanes);
            const Floats dy = Load(dy_row + i, lanes), t = dy * Load(gamma + i, lanes);
            Store(n_row + i, n);
            Store(t_row + i, t);
            Store(dbeta + i, Load(dbeta + i, lanes) + dy, lanes);
            Store(dgamma + i, MulAdd(dy, n, Load(dgamma + i, lanes)), lanes);
            prefetch_dy(i);
            sum_t += t;
            sum_tn = MulAdd(t, n, sum_tn);
          });
      mean_t[r] = static_cast<float>(sums.first * per_element);
      mean_tn[r] = static_cast<float>(sums.second * per_element);
    }

    for (int64_t r = 0; r < count; ++r) {
      const float *n_row = scratch + r * tile.stride, *t_row = n_row + LineFloats(width);
      X* dx = Row<X>(call.dx, first + r, width);
      Gx* dgx = Row<Gx>(call.dgx, first + r, width);
      const float rstd = call.rstd[first + r], offset = mean_t[r];
      const Floats slope = Splat(-mean_tn[r]);
      const auto prefetch_x = Prefetcher<X>(call, call.y ? call.y : call.x, first + r + tile.rows);
      const auto prefetch_gx = Prefetcher<Gx>(call, call.gx, first + r + tile.rows);
      ForEachVector(width, streamed, [=](int64_t i, auto lanes) {
        prefetch_x(i), prefetch_gx(i);
        const Floats dh = MulAdd(Load(n_row + i), slope, Load(t_row + i) - offset) * rstd;
        Store(dx + i, dh * alpha, lanes);
        Store(dgx + i, dh, lanes);
      });
    }
  }
}

template <class X, class Gx, class Source>
void BackwardRows(const Backward& call, RowRange rows, Source source, float* scratch, float* dbeta,
                  float* dgamma) {
  if (rows.end - rows.begin <= kRowsPerBlock) {
    return BackwardBlock<X, Gx>(call, rows, source, scratch, dbeta, dgamma);
  }
  const int64_t width = call.width;
  double* total = reinterpret_cast<double*>(scratch + 2 * LineFloats(width));
  std::memset(total, 0, 2 * width * sizeof(double));
  for (int64_t first = rows.begin; first < rows.end; first += kRowsPerBlock) {
    const RowRange block{rows.group, first, Min(first + kRowsPerBlock, rows.end)};
    BackwardBlock<X, Gx>(call, block, source, scratch, dbeta, dgamma);
    for (int64_t i = 0; i < width; ++i) total[i] += dbeta[i];
    for (int64_t i = 0; i < width; ++i) total[width + i] += dgamma[i];
  }
  for (int64_t i = 0; i < width; ++i) dbeta[i] = static_cast<float>(total[i]);
  for (int64_t i = 0; i < width; ++i) dgamma[i] = static_cast<float>(total[width + i]);
}

}  // namespace

// Scratch lines: 1/gamma, n, t, and four for the two float64 totals.
void RunBackward(const Backward& call, RowRange rows, float* scratch, float* dbeta, float* dgamma) {
  if (call.y) {
    const auto inverse = InverseGamma(call, rows.group);
    ForEachVector(call.width, false,
                  [=](int64_t i, auto lanes) { Store(scratch + i, inverse(i, lanes)); });
  }
  const auto stored_inverse = [=](int64_t i, auto) { return Load(scratch + i); };
  WithSource(call, rows.group, stored_inverse, [&](auto x, auto gx, auto source) {
    BackwardRows<decltype(x), decltype(gx)>(call, rows, source, scratch + LineFloats(call.width),
                                            dbeta, dgamma);
  });
  Fence();
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
