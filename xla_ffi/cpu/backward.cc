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
  struct {
    float offset, slope, factor;
  } rows[kMaxTileRows];  // h's gradient is (t - offset + n*slope)*factor.
};

// Leaves n, t and their means in scratch, and adds to dbeta and dgamma. source(r) gives a row's n.
template <class Y, bool kBothSums = false, class Source>
DEEPNORM_PASS void SumRows(const Backward& call, Tile tile, Source source, Scratch& scratch,
                           const ColumnSums& sums) {
  const int64_t width = call.width;
  const double per_element = 1.0 / width;
  const float* gamma = Row<float>(call.gamma, tile.group, width);
  float *dbeta = sums.to[kDbeta], *dgamma = sums.to[kDgamma];
  if (kBothSums && !(dbeta && dgamma)) __builtin_unreachable();  // Spares the loop two branches.
  const NextTile<Y> next(call, call.dy, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const Y* dy_row = Row<Y>(call.dy, tile.first + r, width);
    const auto normalised = source(r);
    float *n_row = scratch.n + r * tile.stride, *t_row = scratch.t + r * tile.stride;
    const Sums along = SumAlongRow(
        width, next.Prefetcher(r), [=](int64_t i, auto lanes, Floats& sum_t, Floats& sum_tn) {
          const Floats n = ZeroPastEnd(normalised(i, lanes), lanes);
          const Floats dy = Load(dy_row + i, lanes), t = dy * Load(gamma + i, lanes);
          Store(n_row + i, n);
          Store(t_row + i, t);
          Add(dbeta, i, lanes, dy);
          AddProduct(dgamma, i, lanes, dy, n);
          sum_t += t;
          sum_tn = MulAdd(t, n, sum_tn);
        });
    scratch.rows[r] = {call.rms ? 0 : static_cast<float>(along.first * per_element),
                       -static_cast<float>(along.second * per_element), call.rstd[tile.first + r]};
  }
}

template <class Y>
auto FromOutput(const Backward& call, Tile tile, const Scratch& scratch) {
  const auto inverse = [stored = scratch.inverse_gamma](int64_t i, auto) {
    return Load(stored + i);
  };
  return [=, &call](int64_t r) {
    return NormalisedFromOutput<Y>(call, tile.group, tile.first + r, inverse);
  };
}

template <class X>
auto FromSum(const Backward& call, Tile tile) {
  return [=, &call](int64_t r) { return NormalisedFromSum<X>(call, tile.first + r); };
}

// Returns a function from a column to h's gradient, for the tile's row r.
inline auto SumGradient(Tile tile, int64_t r, const Scratch& scratch) {
  const float *n = scratch.n + r * tile.stride, *t = scratch.t + r * tile.stride;
  const float offset = scratch.rows[r].offset, factor = scratch.rows[r].factor;
  const Floats slope = Splat(scratch.rows[r].slope);
  return [=](int64_t i) { return MulAdd(Load(n + i), slope, Load(t + i) - offset) * factor; };
}

// Puts the whole of h's gradient in t's place, so that the later passes need not know of dh.
template <class X>
DEEPNORM_PASS void AddCotangentOfSum(const Backward& call, Tile tile, Scratch& scratch) {
  const NextTile<X> next(call, call.dh, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto through_the_norm = SumGradient(tile, r, scratch);
    const X* dh = Row<X>(call.dh, tile.first + r, call.width);
    float* t = scratch.t + r * tile.stride;
    ForEachVector(call.width, next.Prefetcher(r), [=](int64_t i, auto lanes) {
      Store(t + i, through_the_norm(i) + Load(dh + i, lanes));
    });
    scratch.rows[r] = {0, 0, 1};
  }
}

template <class X, class Gx, Kind kKind>
Residual<X, Gx, kKind> ResidualOf(const Backward& call, Tile tile, int64_t r,
                                  const Scratch& scratch) {
  return {call, tile.group, tile.first + r, scratch.masks + r * tile.stride};
}

// These two are apart from the streaming stores, which any other store among them slows
// severalfold.
template <class X, class Gx, Kind kKind>
DEEPNORM_PASS void AddToDbias(const Backward& call, Tile tile, const Scratch& scratch,
                              float* dbias) {
  const NextTile<Gx> next(call, call.gx, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, kKind>(call, tile, r, scratch);
    const auto dh = SumGradient(tile, r, scratch);
    ForEachVector(call.width, next.Prefetcher(r), [=](int64_t i, auto lanes) {
      Add(dbias, i, lanes, residual.BranchGradient(dh(i), i, lanes));
    });
  }
}

template <class X, class Gx>
DEEPNORM_PASS void AddToFactors(const Backward& call, Tile tile, const Scratch& scratch,
                                float* dalphas, float* dscale) {
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, Kind::kAny>(call, tile, r, scratch);
    const auto dh = SumGradient(tile, r, scratch);
    ForEachVector(call.width, kNoPrefetch, [=](int64_t i, auto lanes) {
      if (dalphas) AddProduct(dalphas, i, lanes, dh(i), Load(residual.x + i, lanes));
      if (dscale) AddProduct(dscale, i, lanes, dh(i), residual.Unscaled(i, lanes));
    });
  }
}

// The earlier passes prefetch what they can, and this one the rest.
template <class X, class Gx, Kind kKind>
DEEPNORM_PASS void StoreGradients(const Backward& call, Tile tile, const void* stream_to_prefetch,
                                  const Scratch& scratch) {
  const int64_t width = call.width;
  const bool streamed = ShouldStream<X>(call, 5, call.dx) && ShouldStream<Gx>(call, 5, call.dgx);
  const NextTile<X> next_x(call, stream_to_prefetch, tile);
  const NextTile<Gx> next_gx(call, call.dbias ? nullptr : call.gx, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, kKind>(call, tile, r, scratch);
    const auto dh = SumGradient(tile, r, scratch);
    X* dx = call.dx ? Row<X>(call.dx, tile.first + r, width) : nullptr;
    Gx* dgx = Row<Gx>(call.dgx, tile.first + r, width);
    const auto prefetch = [x = next_x.Prefetcher(r), gx = next_gx.Prefetcher(r)](int64_t i) {
      x(i), gx(i);
    };
    const auto of_x = [=](Floats value, int64_t i, auto lanes) {
      return value * residual.Alpha(i, lanes);
    };
    const auto of_gx = [=](Floats value, int64_t i, auto lanes) {
      return residual.BranchGradient(value, i, lanes);
    };
    WriteRow(
        width, streamed, prefetch, [=](int64_t i, auto) { return dh(i); }, OutputTo(dx, of_x),
        OutputTo(dgx, of_gx));
  }
}

template <class X, class Gx, class Y, Kind kKind>
void BackwardTile(const Backward& call, Tile tile, Scratch& scratch, const ColumnSums& sums) {
  const bool dropout = call.extras.row_keys;
  // It is prefetched as an array of X, and a narrower y is left to the hardware.
  const void* stream = call.y   ? (sizeof(Y) == sizeof(X) ? call.y : nullptr)
                       : call.h ? call.h
                                : call.x;
  const auto from_inputs = [&call, &scratch, tile](int64_t r) {
    return NormalisedFromInputs(call, tile.first + r,
                                ResidualOf<X, Gx, kKind>(call, tile, r, scratch));
  };
  if (dropout) FillMasks<X>(call, tile, stream, scratch.masks);
  if (call.y) {
    SumRows<Y>(call, tile, FromOutput<Y>(call, tile, scratch), scratch, sums);
  } else if (call.h) {
    SumRows<Y>(call, tile, FromSum<X>(call, tile), scratch, sums);
    if (call.dh) AddCotangentOfSum<X>(call, tile, scratch);
  } else if (call.dbeta && call.dgamma) {
    SumRows<Y, kKind != Kind::kAny>(call, tile, from_inputs, scratch, sums);
  } else {
    SumRows<Y>(call, tile, from_inputs, scratch, sums);
  }
  if constexpr (kKind != Kind::kBare) {
    if (call.dbias) AddToDbias<X, Gx, kKind>(call, tile, scratch, sums.to[kDbias]);
    if (call.dalphas || call.dscale)
      AddToFactors<X, Gx>(call, tile, scratch, sums.to[kDalphas], sums.to[kDscale]);
  }
  StoreGradients<X, Gx, kKind>(call, tile, dropout ? nullptr : stream, scratch);
}

// Writes dx and dgx, and overwrites the sums with these rows' own.
template <class X, class Gx, class Y>
void BackwardChunk(const Backward& call, RowRange rows, Scratch& scratch, const ColumnSums& sums) {
  for (float* sum : sums.to) Clear(sum, 0, call.width);
  const bool is_alone =
      call.h && !call.dh && !call.dx && IsBare(call) && call.gx_type == call.x_type;
  if (is_alone && call.width <= kMaxNarrowWidth) return RunNarrowBackward(call, rows, sums);
  ForEachTile(rows, call.width, [&](Tile tile) {
    WithKind(call, [&](auto kind) { BackwardTile<X, Gx, Y, kind>(call, tile, scratch, sums); });
  });
}

template <class X, class Gx, class Y>
void BackwardRows(const Backward& call, RowRange rows, Scratch& scratch, ColumnSums sums) {
  if (rows.end - rows.begin <= kRowsPerChunk)
    return BackwardChunk<X, Gx, Y>(call, rows, scratch, sums);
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
  for (int64_t first = rows.begin; first < rows.end; first += kRowsPerChunk) {
    const RowRange chunk{rows.group, first, Min(first + kRowsPerChunk, rows.end)};
    BackwardChunk<X, Gx, Y>(call, chunk, scratch, sums);
    for_each_sum([](double& total, float& sum) { total += sum; });
  }
  for_each_sum([](double& total, float& sum) { sum = static_cast<float>(total); });
}

}  // namespace

void RunBackward(const Backward& call, RowRange rows, float* memory, ColumnSums sums) {
  Scratch scratch(call, memory);
  if (call.y) {
    const auto inverse = InverseGamma(call, rows.group);
    ForEachVector(call.width, kNoPrefetch, [=](int64_t i, auto lanes) {
      Store(scratch.inverse_gamma + i, inverse(i, lanes));
    });
  }
  WithElementTypes<BF16, F16>(
      call, [&](auto... types) { BackwardRows<decltype(types)...>(call, rows, scratch, sums); });
  Fence();
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
