// The backward, in two passes over a row: its sums, and its gradients.
#include "cpu/gradients.h"
#include "cpu/kernels.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

// h's gradient through the norm is (t - offset + n*slope)*factor.
struct RowTerms {
  float offset, slope, factor;
};

struct Scratch {
  Scratch(const Backward& call, float* memory)
      : masks(memory),
        inverse_gamma(masks + MaskFloats(call)),
        n(inverse_gamma + LineFloats(call.width)),
        t(n + LineFloats(call.width)),
        totals(reinterpret_cast<double*>(t + LineFloats(call.width))) {}
  float *masks, *inverse_gamma, *n, *t;
  double* totals;
  Sums along;  // Of t and t*n, in the strips of a row that have been read.
  RowTerms terms[kMaxTileRows];
};

// Which of dbeta and dgamma are wanted. Knowing spares the loop two branches for each vector.
enum class Wanted { kBoth, kDgamma, kAny };

// Leaves n, t and the rows' terms in scratch, and adds to dbeta and dgamma.
template <class Y, Wanted kWanted = Wanted::kAny, class Source>
DEEPNORM_PASS void SumRows(const Backward& __restrict call, const Tile& __restrict tile,
                           Source source, Scratch& __restrict scratch, const ColumnSums& sums) {
  const int64_t width = call.width;
  const double per_element = 1.0 / width;
  const float* gamma = Row<float>(call.gamma, tile.group, width);
  float *dbeta = kWanted == Wanted::kDgamma ? nullptr : sums.to[kDbeta], *dgamma = sums.to[kDgamma];
  if (kWanted == Wanted::kBoth && !dbeta) __builtin_unreachable();
  if (kWanted != Wanted::kAny && !dgamma) __builtin_unreachable();
  const NextTile<Y> next(call, call.dy, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const Y* dy_row = Row<Y>(call.dy, tile.first + r, width);
    const auto normalised = source(call, tile, r);
    float *n_row = scratch.n + r * tile.stride, *t_row = scratch.t + r * tile.stride;
    const auto add = [=](int64_t i, auto lanes, Floats& sum_t, Floats& sum_tn) {
      const Floats n = ZeroPastEnd(normalised(i, lanes), lanes);
      const Floats dy = Load(dy_row + i, lanes), t = dy * Load(gamma + i, lanes);
      Store(n_row + i, n);
      Store(t_row + i, t);
      Add(dbeta, i, lanes, dy);
      AddProduct(dgamma, i, lanes, dy, n);
      sum_t += t;
      sum_tn = MulAdd(t, n, sum_tn);
    };
    Sums along = SumAlongChunk(tile.columns, next.Prefetcher(r), add);
    if (tile.columns.begin > 0) along += scratch.along;
    if (tile.columns.end < width) {
      scratch.along = along;
    } else {
      scratch.terms[r] = {call.rms ? 0 : static_cast<float>(along.first * per_element),
                          -static_cast<float>(along.second * per_element),
                          call.rstd[tile.first + r]};
    }
  }
}

// The sources of n. Each is a function from a tile's row, and gives a function from a column.
template <class Y>
auto FromOutput(const float* inverse_gamma) {
  return [=](const Backward& call, const Tile& tile, int64_t r) {
    const auto inverse = [=](int64_t i, auto) { return Load(inverse_gamma + i); };
    return NormalisedFromOutput<Y>(call, tile.group, tile.first + r, inverse);
  };
}

template <class X>
auto FromSum() {
  return [](const Backward& call, const Tile& tile, int64_t r) {
    return NormalisedFromSum<X>(call, tile.first + r);
  };
}

template <class X, class Gx, Variant kVariant>
auto FromInputs(const float* masks) {
  return [=](const Backward& call, const Tile& tile, int64_t r) {
    return NormalisedFromInputs(call, tile.first + r,
                                ResidualOf<X, Gx, kVariant>(call, tile, r, masks));
  };
}

// Runs SumRows on the call's source of n.
template <class X, class Gx, class Y, Variant kVariant>
void SumRowsOfCall(const Backward& call, const Tile& tile, Scratch& scratch,
                   const ColumnSums& sums) {
  if (call.kind == CallKind::kSavedOutput)
    return SumRows<Y>(call, tile, FromOutput<Y>(scratch.inverse_gamma), scratch, sums);
  if (call.kind == CallKind::kNoBranch || call.kind == CallKind::kReturnedSum) {
    if (!call.dgamma) return SumRows<Y>(call, tile, FromSum<X>(), scratch, sums);
    if (!call.dbeta) return SumRows<Y, Wanted::kDgamma>(call, tile, FromSum<X>(), scratch, sums);
    return SumRows<Y, Wanted::kBoth>(call, tile, FromSum<X>(), scratch, sums);
  }
  const auto from_inputs = FromInputs<X, Gx, kVariant>(scratch.masks);
  if constexpr (kVariant != Variant::kAny) {
    if (call.dbeta && call.dgamma)
      return SumRows<Y, Wanted::kBoth>(call, tile, from_inputs, scratch, sums);
  }
  SumRows<Y>(call, tile, from_inputs, scratch, sums);
}

// Returns a function from a column to h's gradient, for the tile's row r.
inline auto Gradient(const Tile& tile, int64_t r, const Scratch& scratch, RowTerms terms) {
  const float *n = scratch.n + r * tile.stride, *t = scratch.t + r * tile.stride;
  return [=](int64_t i) {
    return MulAdd(Load(n + i), Splat(terms.slope), Load(t + i) - terms.offset) * terms.factor;
  };
}

// Puts the whole of h's gradient in t's place, so that the later passes need not read dh.
template <class X>
DEEPNORM_PASS void AddCotangentOfSum(const Backward& __restrict call, const Tile& __restrict tile,
                                     const Scratch& __restrict scratch) {
  const NextTile<X> next(call, call.dh, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto through_the_norm = Gradient(tile, r, scratch, scratch.terms[r]);
    const X* dh = Row<X>(call.dh, tile.first + r, call.width);
    float* t = scratch.t + r * tile.stride;
    ForEachVector(tile.columns, next.Prefetcher(r), [=](int64_t i, auto lanes) {
      Store(t + i, through_the_norm(i) + Load(dh + i, lanes));
    });
  }
}

inline auto WholeGradient(const Backward& call, const Tile& tile, int64_t r,
                          const Scratch& scratch) {
  return Gradient(tile, r, scratch, call.dh ? RowTerms{0, 0, 1} : scratch.terms[r]);
}

// These two are apart from the streaming stores, which on some processors any other store among
// them slows severalfold.
template <class X, class Gx, Variant kVariant>
DEEPNORM_PASS void AddToDbias(const Backward& __restrict call, const Tile& __restrict tile,
                              NextTile<Gx> next, const Scratch& __restrict scratch, float* dbias) {
  if (!dbias) __builtin_unreachable();
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, kVariant>(call, tile, r, scratch.masks);
    const auto dh = WholeGradient(call, tile, r, scratch);
    ForEachVector(tile.columns, next.Prefetcher(r), [=](int64_t i, auto lanes) {
      Add(dbias, i, lanes, residual.BranchGradient(dh(i), i, lanes));
    });
  }
}

template <class X, class Gx>
DEEPNORM_PASS void AddToFactors(const Backward& __restrict call, const Tile& __restrict tile,
                                const Scratch& __restrict scratch, float* dalphas, float* dscale) {
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, Variant::kAny>(call, tile, r, scratch.masks);
    const auto dh = WholeGradient(call, tile, r, scratch);
    ForEachVector(tile.columns, kNoPrefetch, [=](int64_t i, auto lanes) {
      if (dalphas) AddProduct(dalphas, i, lanes, dh(i), Load(residual.x + i, lanes));
      if (dscale) AddProduct(dscale, i, lanes, dh(i), residual.Unscaled(i, lanes));
    });
  }
}

// A kBiased call that is not streamed may add to dbias here, which saves a pass.
template <class X, class Gx, Variant kVariant>
DEEPNORM_PASS void WriteGradients(const Backward& __restrict call, const Tile& __restrict tile,
                                  bool streamed, NextTile<X> next_stream, NextTile<Gx> next_gx,
                                  const Scratch& scratch, float* dbias) {
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, kVariant>(call, tile, r, scratch.masks);
    const auto whole = WholeGradient(call, tile, r, scratch);
    X* dx = call.dx ? Row<X>(call.dx, tile.first + r, call.width) : nullptr;
    Gx* dgx = Row<Gx>(call.dgx, tile.first + r, call.width);
    const auto prefetch = Both(next_stream.Prefetcher(r), next_gx.Prefetcher(r));
    const auto of_x = [=](Floats dh, int64_t i, auto lanes) {
      return dh * residual.Alpha(i, lanes);
    };
    const auto of_gx = [=](Floats dh, int64_t i, auto lanes) {
      const Floats gradient = residual.BranchGradient(dh, i, lanes);
      if (kVariant == Variant::kBiased && !std::is_same_v<decltype(lanes), Streamed>)
        Add(dbias, i, lanes, gradient);
      return gradient;
    };
    WriteRow(
        tile.columns, streamed, prefetch, [=](int64_t i, auto) { return whole(i); },
        OutputTo(dx, of_x), OutputTo(dgx, of_gx));
  }
}

// In a plain pre-norm call, h's gradient is the only one to write, so one pass can add dh too.
template <class X>
DEEPNORM_PASS void WriteGradientOfSum(const Backward& __restrict call, const Tile& __restrict tile,
                                      bool streamed, const Scratch& scratch) {
  const NextTile<X> next_h(call, call.h, tile), next_dh(call, call.dh, tile);
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto through_the_norm = Gradient(tile, r, scratch, scratch.terms[r]);
    const X* dh = Row<X>(call.dh, tile.first + r, call.width);
    const auto whole = [=](int64_t i, auto lanes) {
      return through_the_norm(i) + Load(dh + i, lanes);
    };
    WriteRow(tile.columns, streamed, Both(next_h.Prefetcher(r), next_dh.Prefetcher(r)), whole,
             OutputTo(Row<X>(call.dgx, tile.first + r, call.width)));
  }
}

enum class Pass { kNone, kFillMasks, kAddToDbias, kWriteGradients };

// Which pass prefetches the stream, and which gx. A pass that works only on scratch leaves memory
// idle, so it takes one of them if it runs. dy and dh are prefetched by the passes that read them.
struct PrefetchedBy {
  Pass stream = Pass::kWriteGradients, gx = Pass::kWriteGradients;
};

template <class X, class Y>
PrefetchedBy PlanPrefetches(const Backward& call, bool dropout, bool dbias_apart) {
  PrefetchedBy by;
  if (dropout) by.stream = Pass::kFillMasks;
  if (dbias_apart) by.gx = Pass::kAddToDbias;
  // The passes prefetch the stream as an array of X, so a narrower y is left to the hardware.
  if (call.kind == CallKind::kSavedOutput && sizeof(Y) != sizeof(X)) by.stream = Pass::kNone;
  return by;
}

template <class X, class Gx, class Y, Variant kVariant>
void BackwardTiles(const Backward& call, RowRange rows, Scratch& scratch, const ColumnSums& sums) {
  const bool dropout = call.extras.row_keys;
  const bool streamed = ShouldStream<X>(call, 5, call.dx) && ShouldStream<Gx>(call, 5, call.dgx);
  const bool dbias_apart = call.dbias && (streamed || kVariant != Variant::kBiased);
  const PrefetchedBy by = PlanPrefetches<X, Y>(call, dropout, dbias_apart);
  const void* stream = StreamOf(call);
  const auto next_stream = [&](const Tile& tile, Pass pass) {
    return NextTile<X>(call, stream, tile).OnlyIf(pass == by.stream);
  };
  const auto next_gx = [&](const Tile& tile, Pass pass) {
    return NextTile<Gx>(call, call.gx, tile).OnlyIf(pass == by.gx);
  };
  const auto read = [&](const Tile& tile) {
    if (dropout) FillMasks(call, tile, next_stream(tile, Pass::kFillMasks), scratch.masks);
    SumRowsOfCall<X, Gx, Y, kVariant>(call, tile, scratch, sums);
  };
  const auto write = [&](const Tile& tile) {
    if constexpr (kVariant == Variant::kBare && std::is_same_v<X, Gx>) {
      if (call.dh && !call.dx) return WriteGradientOfSum<X>(call, tile, streamed, scratch);
    }
    if (call.dh) AddCotangentOfSum<X>(call, tile, scratch);
    if constexpr (kVariant != Variant::kBare) {
      if (dbias_apart)
        AddToDbias<X, Gx, kVariant>(call, tile, next_gx(tile, Pass::kAddToDbias), scratch,
                                    sums.to[kDbias]);
      if (call.dalphas || call.dscale)
        AddToFactors<X, Gx>(call, tile, scratch, sums.to[kDalphas], sums.to[kDscale]);
    }
    WriteGradients<X, Gx, kVariant>(call, tile, streamed, next_stream(tile, Pass::kWriteGradients),
                                    next_gx(tile, Pass::kWriteGradients), scratch,
                                    dbias_apart ? nullptr : sums.to[kDbias]);
  };
  ReadAndWriteInTurns(rows, call.width, read, write);
}

// Writes dx and dgx, and overwrites the sums with these rows' own.
template <class X, class Gx, class Y>
void BackwardChunk(const Backward& call, RowRange rows, Scratch& scratch, const ColumnSums& sums) {
  for (float* sum : sums.to) Clear(sum, 0, call.width);
  if (call.kind == CallKind::kNoBranch && call.width <= kMaxNarrowWidth)
    return RunNarrowBackward(call, rows, sums);
  WithVariant(call,
              [&](auto variant) { BackwardTiles<X, Gx, Y, variant>(call, rows, scratch, sums); });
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
  if (call.kind == CallKind::kSavedOutput) {
    const auto inverse = InverseGamma(call, rows.group);
    ForEachVector({0, call.width}, kNoPrefetch, [=](int64_t i, auto lanes) {
      Store(scratch.inverse_gamma + i, inverse(i, lanes));
    });
  }
  WithElementTypes<BF16, F16>(
      call, [&](auto... types) { BackwardRows<decltype(types)...>(call, rows, scratch, sums); });
  Fence();
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
