// The forward, in two passes over a row: h with its statistics, and y.
#include "cpu/kernels.h"
#include "cpu/residual.h"
#include "cpu/variance.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

// A tile's rows of h, in x or in scratch.
template <class H>
struct TileRows {
  const H* first;
  int64_t stride;

  const H* operator[](int64_t r) const { return first + r * stride; }
};

// Adds to each row's sums of h and of its squares. If there is a branch, leaves h in scratch.
// kRounds rounds h to X.
template <class X, class Gx, Variant kVariant, bool kRounds>
DEEPNORM_PASS void SumRows(const Forward& __restrict call, const Tile& __restrict tile,
                           NextTile<X> next, const float* masks, float* scratch, Sums* sums) {
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto residual = ResidualOf<X, Gx, kVariant>(call, tile, r, masks);
    float* h = scratch + r * tile.stride;
    const auto add = [=](int64_t i, auto lanes, Floats& sum, Floats& square) {
      const Floats exact = ZeroPastEnd(residual(i, lanes), lanes);
      const Floats value = kRounds ? Round(exact, X{}) : exact;
      if (kVariant != Variant::kAlone) Store(h + i, value);
      sum += value;
      square = MulAdd(value, value, square);
    };
    Sums along = SumAlongChunk(tile.columns, next.Prefetcher(r), add);
    if (tile.columns.begin > 0) along += sums[r];
    sums[r] = along;
  }
}

template <class H>
Sums SumDeviations(const H* h, int64_t width, float centre) {
  return SumAlongRow(width, [=](int64_t i, auto lanes, Floats& sum, Floats& square) {
    const Floats c = ZeroPastEnd(Load(h + i, lanes) - centre, lanes);
    sum += c;
    square = MulAdd(c, c, square);
  });
}

template <class H>
DEEPNORM_PASS void FindStatistics(const Forward& __restrict call, const Tile& __restrict tile,
                                  TileRows<H> h, Sums* sums) {
  const double per_element = 1.0 / call.width;
  float centres[kMaxTileRows]{};
  for (int64_t r = 0; r < tile.count && !call.rms; ++r) {
    const double mean = sums[r].first * per_element;
    if (IsCentred(mean, sums[r].second * per_element)) continue;
    centres[r] = CentreFor(call, static_cast<float>(mean));
    sums[r] = SumDeviations(h[r], call.width, centres[r]);
  }
  for (int64_t r = 0; r < tile.count; ++r) {
    const double shift = call.rms ? 0 : sums[r].first * per_element;
    const double square = sums[r].second * per_element, variance = square - shift * shift;
    const float spread = static_cast<float>(variance < 0 ? 0 : variance) + call.epsilon;
    const auto [mean, rstd] = AfterOverflow<float>(
        call, {static_cast<float>(centres[r] + shift), 1 / __builtin_sqrtf(spread)}, square);
    if (!call.rms) call.mean[tile.first + r] = mean;
    call.rstd[tile.first + r] = rstd;
  }
}

template <class X>
DEEPNORM_PASS void WriteSums(const Forward& __restrict call, const Tile& __restrict tile,
                             TileRows<float> h) {
  const bool streamed = ShouldStream<X>(call, 4, call.h);
  for (int64_t r = 0; r < tile.count; ++r) {
    const auto value = [from = h[r]](int64_t i, auto) { return Load(from + i); };
    WriteRow(tile.columns, streamed, kNoPrefetch, value,
             OutputTo(Row<X>(call.h, tile.first + r, call.width)));
  }
}

template <class Y, class H, class Next>
DEEPNORM_PASS void WriteOutput(const Forward& __restrict call, const Tile& __restrict tile,
                               TileRows<H> h, NextTile<Next> next) {
  const float* gamma = Row<float>(call.gamma, tile.group, call.width);
  const float* beta = Row<float>(call.beta, tile.group, call.width);
  const bool streamed = ShouldStream<Y>(call, call.kind == CallKind::kNoBranch ? 2 : 3, call.y);
  for (int64_t r = 0; r < tile.count; ++r) {
    const int64_t row = tile.first + r;
    const float mean = call.rms ? 0 : call.mean[row], rstd = call.rstd[row];
    const auto output = [=, from = h[r]](int64_t i, auto lanes) {
      const Floats n = (Load(from + i, lanes) - mean) * rstd;
      return MulAdd(n, Load(gamma + i, lanes), Load(beta + i, lanes));
    };
    WriteRow(tile.columns, streamed, next.Prefetcher(r), output,
             OutputTo(Row<Y>(call.y, row, call.width)));
  }
}

// With no branch, h is x, and both passes read it where it is.
template <class X, class Y>
void NormaliseRows(const Forward& call, RowRange rows, float* scratch) {
  Sums sums[kMaxTileRows];
  const auto x = [&](const Tile& tile) {
    return TileRows<X>{Row<X>(call.x, tile.first, call.width), call.width};
  };
  const auto read = [&](const Tile& tile) {
    SumRows<X, X, Variant::kAlone, false>(call, tile, NextTile<X>(), scratch, scratch, sums);
    if (tile.columns.end == call.width) FindStatistics(call, tile, x(tile), sums);
  };
  const auto write = [&](const Tile& tile) {
    WriteOutput<Y>(call, tile, x(tile), NextTile<X>(call, call.x, tile));
  };
  ReadAndWriteInTurns(rows, call.width, read, write);
}

template <class X, class Gx, class Y, Variant kVariant>
void AddAndNormaliseRows(const Forward& call, RowRange rows, float* masks, float* scratch) {
  const bool dropout = call.extras.row_keys, returns_sum = call.kind == CallKind::kReturnedSum;
  const auto sum_rows =
      returns_sum ? SumRows<X, Gx, kVariant, sizeof(X) == 2> : SumRows<X, Gx, kVariant, false>;
  Sums sums[kMaxTileRows];
  const auto h = [&](const Tile& tile) { return TileRows<float>{scratch, tile.stride}; };
  const auto read = [&](const Tile& tile) {
    const NextTile<X> next_x(call, call.x, tile);
    if (dropout) FillMasks(call, tile, next_x, masks);
    sum_rows(call, tile, next_x.OnlyIf(!dropout), masks, scratch, sums);
    if (tile.columns.end == call.width) FindStatistics(call, tile, h(tile), sums);
  };
  const auto write = [&](const Tile& tile) {
    if (returns_sum) WriteSums<X>(call, tile, h(tile));
    WriteOutput<Y>(call, tile, h(tile), NextTile<Gx>(call, call.gx, tile));
  };
  ReadAndWriteInTurns(rows, call.width, read, write);
}

}  // namespace

void RunForward(const Forward& call, RowRange rows, float* scratch) {
  const bool has_branch = call.kind != CallKind::kNoBranch;
  if (!has_branch && call.width <= kMaxNarrowWidth) return RunNarrowForward(call, rows);
  WithElementTypes<BF16, F16>(call, [&](auto x, auto gx, auto y) {
    using X = decltype(x);
    using Gx = decltype(gx);
    using Y = decltype(y);
    if (!has_branch) return NormaliseRows<X, Y>(call, rows, scratch);
    WithVariant(call, [&](auto variant) {
      AddAndNormaliseRows<X, Gx, Y, variant>(call, rows, scratch, scratch + MaskFloats(call));
    });
  });
  Fence();
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
