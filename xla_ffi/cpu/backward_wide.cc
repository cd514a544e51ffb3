// The backward of a few very wide rows, which reads them twice: see kMinWidthByColumns in
// split.cc.
#include "cpu/gradients.h"
#include "cpu/kernels.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

// Calls f(X{}, Gx{}, Y{}, source), where source(row) gives that row's n.
template <class F>
void WithSource(const Backward& call, int64_t group, F f) {
  WithElementTypes<BF16, F16>(call, [&](auto x, auto gx, auto y) {
    using X = decltype(x);
    using Bare = Residual<X, decltype(gx), Variant::kBare>;
    const auto from_output = [&](int64_t row) {
      return NormalisedFromOutput<decltype(y)>(call, group, row, InverseGamma(call, group));
    };
    const auto from_inputs = [&](int64_t row) {
      return NormalisedFromInputs(call, row, Bare(call, group, row, nullptr));
    };
    const auto from_sum = [&](int64_t row) { return NormalisedFromSum<X>(call, row); };
    if (call.kind == CallKind::kSavedOutput) return f(x, gx, y, from_output);
    if (call.kind == CallKind::kBranch) return f(x, gx, y, from_inputs);
    return f(x, gx, y, from_sum);
  });
}

template <class Y, class Source>
DEEPNORM_PASS RowMeans MeansOfRow(const Backward& call, int64_t row, Source source) {
  const Y* dy = Row<Y>(call.dy, row, call.width);
  const float* gamma = Row<float>(call.gamma, row / call.rows, call.width);
  const auto normalised = source(row);
  const Sums sums =
      SumAlongRow(call.width, [=](int64_t i, auto lanes, Floats& sum_t, Floats& sum_tn) {
        const Floats t = Load(dy + i, lanes) * Load(gamma + i, lanes);
        sum_t += t;
        sum_tn = MulAdd(t, ZeroPastEnd(normalised(i, lanes), lanes), sum_tn);
      });
  return {call.rms ? 0 : static_cast<float>(sums.first / call.width),
          static_cast<float>(sums.second / call.width)};
}

// The sums have a loop of their own: their stores would slow the streaming ones severalfold.
template <class X, class Gx, class Y, class Source>
DEEPNORM_PASS void BackwardColumns(const Backward& call, ColumnRange columns, Source source,
                                   const RowMeans* means) {
  const int64_t width = call.width;
  const Columns own{columns.begin, columns.end};
  const float alpha = call.alpha;
  const float* gamma = Row<float>(call.gamma, columns.group, width);
  float* dbeta = call.dbeta ? call.dbeta + columns.group * width : nullptr;
  float* dgamma = call.dgamma ? call.dgamma + columns.group * width : nullptr;
  Clear(dbeta, columns.begin, columns.end), Clear(dgamma, columns.begin, columns.end);

  const bool streamed = ShouldStream<X>(call, 5, call.dx) && ShouldStream<Gx>(call, 5, call.dgx);

  for (int64_t row = columns.group * call.rows; row < (columns.group + 1) * call.rows; ++row) {
    const Y* dy = Row<Y>(call.dy, row, width);
    X* dx = call.dx ? Row<X>(call.dx, row, width) : nullptr;
    Gx* dgx = Row<Gx>(call.dgx, row, width);
    const auto normalised = source(row);
    const float rstd = call.rstd[row], offset = means[row].t;
    const Floats slope = Splat(-means[row].tn);
    const auto dh = [=](int64_t i, auto lanes) {
      const Floats t = Load(dy + i, lanes) * Load(gamma + i, lanes);
      return MulAdd(normalised(i, lanes), slope, t - offset) * rstd;
    };
    const auto of_x = [=](Floats value, int64_t, auto) { return value * alpha; };
    WriteRow(own, streamed, kNoPrefetch, dh, OutputTo(dx, of_x), OutputTo(dgx));
    ForEachVector(own, kNoPrefetch, [=](int64_t i, auto lanes) {
      Add(dbeta, i, lanes, Load(dy + i, lanes));
      AddProduct(dgamma, i, lanes, Load(dy + i, lanes), normalised(i, lanes));
    });
  }
}

}  // namespace

RowMeans RunRowMeans(const Backward& call, int64_t row) {
  const int64_t group = row / call.rows;
  RowMeans means;
  WithSource(call, group, [&](auto, auto, auto y, auto source) {
    means = MeansOfRow<decltype(y)>(call, row, source);
  });
  return means;
}

void RunBackwardColumns(const Backward& call, ColumnRange columns, const RowMeans* means) {
  WithSource(call, columns.group, [&](auto x, auto gx, auto y, auto source) {
    BackwardColumns<decltype(x), decltype(gx), decltype(y)>(call, columns, source, means);
  });
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
