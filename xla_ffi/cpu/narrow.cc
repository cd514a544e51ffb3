// The norm of narrow rows with no branch, as in QK-norm. These need no scratch.
//
// The sums along rows take four rows at a time. Those share the loop, the loads of gamma, the
// stores to the sums over rows, and the steps that finish a sum, which on a narrow row cost as much
// as its elements do. A row's results do not depend on its place among the four.
#include "cpu/gradients.h"
#include "cpu/kernels.h"
#include "cpu/variance.h"

namespace deepnorm::cpu::DEEPNORM_ISA {
namespace {

constexpr int kQuad = 4;

// Calls f(0) to f(3).
template <class F>
inline void ForQuad(F f) {
  f(0), f(1), f(2), f(3);
}

// Calls f(tile) for tiles of whole quads. The passes write {0, width}, not the tile's columns: on
// rows this short, a start that the compiler does not know costs up to a fifth of the time.
template <class F>
void ForEachTile(RowRange rows, int64_t width, F f) {
  const Tiling tiling(rows, width, kQuad);
  for (int64_t first = rows.begin; first < rows.end; first += tiling.capacity)
    f(tiling.WholeRowsAt(first));
}

// A value for each row of a tile, with room for a whole last quad.
struct EachRow {
  float values[kMaxTileRows];

  QuadFloats Quad(int64_t r) const {
    return QuadFloats{values[r], values[r + 1], values[r + 2], values[r + 3]};
  }
  void Read(const float* array, const Tile& tile) {
    std::memcpy(values, array + tile.first, tile.count * sizeof(float));
    // As in QuadRows. Clang 22 miscompiles a loop that copies each value from the one before it.
    const float last = values[tile.count - 1];
    for (int64_t r = tile.count; r < RoundUp(tile.count, kQuad); ++r) values[r] = last;
  }
  void Write(float* array, const Tile& tile) const {
    std::memcpy(array + tile.first, values, tile.count * sizeof(float));
  }
  void SetQuad(int64_t r, QuadFloats quad) { std::memcpy(values + r, &quad, sizeof(quad)); }
};

// The rows of a tile from r on. Past its end, the last row stands in.
template <class T>
struct QuadRows {
  QuadRows(const void* array, int64_t width, const Tile& tile, int64_t r) {
    ForQuad(
        [&](int k) { rows[k] = Row<T>(array, tile.first + Min(r + k, tile.count - 1), width); });
  }
  const T* rows[kQuad];
};

struct QuadPair {
  QuadFloats first, second;
};

// Calls add(column, lanes, first, second) for each vector of four rows, with an accumulator for
// each row in both arrays.
template <class Prefetch, class F>
inline QuadPair MeansAlongRows(int64_t width, Prefetch prefetch, F add) {
  constexpr int64_t kRun = kRunVectors * kLanes;
  const auto sum_run = [&](int64_t i) {
    const int64_t end = Min(width, i + kRun);
    Floats first[kQuad]{}, second[kQuad]{};
    for (; i + kLanes <= end; i += kLanes) prefetch(kQuad * i), add(i, Whole{}, first, second);
    if (i < end) add(i, Tail{end - i}, first, second);
    return QuadPair{SumLanesOfFour(first), SumLanesOfFour(second)};
  };
  auto [first, second] = sum_run(0);  // Apart from the others, so that its start is known.
  for (int64_t i = kRun; i < Min(width, kMaxNarrowWidth); i += kRun) {
    const auto more = sum_run(i);
    first += more.first, second += more.second;
  }
  const auto count = static_cast<float>(width);
  return {first / count, second / count};
}

// Of the deviations from `centre`, or of the elements themselves if that is a plain 0.
template <bool kRms, class X, class Prefetch, class Centre>
inline QuadPair MeansAndSquares(QuadRows<X> x, int64_t width, Prefetch prefetch, Centre centre) {
  return MeansAlongRows(width, prefetch, [=](int64_t i, auto lanes, Floats* sums, Floats* squares) {
    ForQuad([&](int k) {
      Floats c = Load(x.rows[k] + i, lanes);
      if constexpr (std::is_same_v<Centre, QuadFloats>) c = ZeroPastEnd(c - centre[k], lanes);
      if (!kRms) sums[k] += c;
      squares[k] = MulAdd(c, c, squares[k]);
    });
  });
}

// As in forward.cc, a row that is not centred is summed again.
template <class X, bool kRms>
DEEPNORM_PASS void FindStatistics(const Forward& __restrict call, const Tile& __restrict tile,
                                  EachRow& means, EachRow& rstds) {
  const int64_t width = call.width;
  const NextTile<X> next(call, call.x, tile);
  for (int64_t r = 0; r < tile.count; r += kQuad) {
    const QuadRows<X> x(call.x, width, tile, r);
    QuadPair found = MeansAndSquares<kRms>(x, width, next.Prefetcher(r), 0);
    QuadFloats centre{};
    const auto centred = IsCentred(found.first, found.second);
    if (!kRms && !(centred[0] & centred[1] & centred[2] & centred[3])) {
      centre = centred ? centre : CentreFor(call, found.first);
      found = MeansAndSquares<kRms>(x, width, kNoPrefetch, centre);
    }
    const auto [shift, square] = found;
    const QuadFloats variance = square - shift * shift;
    const QuadFloats spread = (variance < 0 ? 0 : variance) + call.epsilon;
    QuadFloats root;
    ForQuad([&](int k) { root[k] = __builtin_sqrtf(spread[k]); });
    const auto [mean, rstd] = AfterOverflow(call, {centre + shift, 1 / root}, square);
    means.SetQuad(r, mean), rstds.SetQuad(r, rstd);
  }
}

template <class X, class Y>
DEEPNORM_PASS void WriteOutput(const Forward& __restrict call, const Tile& __restrict tile,
                               const EachRow& means, const EachRow& rstds) {
  const int64_t width = call.width;
  const float* gamma = Row<float>(call.gamma, tile.group, width);
  const float* beta = Row<float>(call.beta, tile.group, width);
  const bool streamed = ShouldStream<Y>(call, 2, call.y);
  const X* x = Row<X>(call.x, tile.first, width);
  Y* y = Row<Y>(call.y, tile.first, width);
  for (int64_t r = 0; r < tile.count; ++r, x += width, y += width) {
    const float mean = means.values[r], rstd = rstds.values[r];
    const auto output = [=](int64_t i, auto lanes) {
      const Floats n = (Load(x + i, lanes) - mean) * rstd;
      return MulAdd(n, Load(gamma + i, lanes), Load(beta + i, lanes));
    };
    WriteRow({0, width}, streamed, kNoPrefetch, output, OutputTo(y));
  }
}

// x's gradient is (t + offset + (x - mean)*slope)*rstd.
struct RowTerms {
  EachRow means, rstds, offsets, slopes;
};

template <class X, class Y, bool kRms>
DEEPNORM_PASS void SumRows(const Backward& __restrict call, const Tile& __restrict tile,
                           RowTerms& terms, const ColumnSums& sums) {
  const int64_t width = call.width;
  const float* gamma = Row<float>(call.gamma, tile.group, width);
  float *dbeta = sums.to[kDbeta], *dgamma = sums.to[kDgamma];
  const NextTile<Y> next(call, call.dy, tile);
  alignas(64) static const Y zeros[kMaxNarrowWidth]{};  // The dy of a row that stands in.
  for (int64_t r = 0; r < tile.count; r += kQuad) {
    const QuadRows<X> x(call.h, width, tile, r);
    QuadRows<Y> dys(call.dy, width, tile, r);
    ForQuad([&](int k) {
      if (r + k >= tile.count) dys.rows[k] = zeros;
    });
    const QuadFloats mean = terms.means.Quad(r), rstd = terms.rstds.Quad(r);
    const auto add = [=](int64_t i, auto lanes, Floats* sum_t, Floats* sum_tn) {
      const Floats scale = Load(gamma + i, lanes);
      Floats of_beta{}, of_gamma{};
      ForQuad([&](int k) {
        const Floats h = Load(x.rows[k] + i, lanes), dy = Load(dys.rows[k] + i, lanes);
        const Floats dyn = dy * (kRms ? h * rstd[k] : ZeroPastEnd((h - mean[k]) * rstd[k], lanes));
        of_beta = k ? of_beta + dy : dy, of_gamma = k ? of_gamma + dyn : dyn;
        if (!kRms) sum_t[k] = MulAdd(dy, scale, sum_t[k]);
        sum_tn[k] = MulAdd(dyn, scale, sum_tn[k]);
      });
      Add(dbeta, i, lanes, of_beta), Add(dgamma, i, lanes, of_gamma);
    };
    const auto [t, tn] = MeansAlongRows(width, next.Prefetcher(r), add);
    terms.offsets.SetQuad(r, -t), terms.slopes.SetQuad(r, -tn * rstd);
  }
}

template <class X, class Y>
DEEPNORM_PASS void WriteGradient(const Backward& __restrict call, const Tile& __restrict tile,
                                 const RowTerms& terms) {
  const int64_t width = call.width;
  const float* gamma = Row<float>(call.gamma, tile.group, width);
  const bool streamed = ShouldStream<X>(call, 3, call.dgx);
  const NextTile<X> next(call, call.h, tile);
  const X* x = Row<X>(call.h, tile.first, width);
  const Y* dy = Row<Y>(call.dy, tile.first, width);
  X* dx = Row<X>(call.dgx, tile.first, width);
  for (int64_t r = 0; r < tile.count; ++r, x += width, dy += width, dx += width) {
    const float mean = terms.means.values[r], rstd = terms.rstds.values[r];
    const Floats offset = Splat(terms.offsets.values[r]), slope = Splat(terms.slopes.values[r]);
    const auto gradient = [=](int64_t i, auto lanes) {
      const Floats centred = Load(dy + i, lanes) * Load(gamma + i, lanes) + offset;
      return MulAdd(Load(x + i, lanes) - mean, slope, centred) * rstd;
    };
    WriteRow({0, width}, streamed, next.Prefetcher(r), gradient, OutputTo(dx));
  }
}

}  // namespace

void RunNarrowForward(const Forward& call, RowRange rows) {
  WithElementTypes<BF16, F16>(call, [&](auto x, auto, auto y) {
    using X = decltype(x);
    EachRow means{}, rstds{};
    ForEachTile(rows, call.width, [&](const Tile& tile) {
      (call.rms ? FindStatistics<X, true> : FindStatistics<X, false>)(call, tile, means, rstds);
      WriteOutput<X, decltype(y)>(call, tile, means, rstds);
      if (!call.rms) means.Write(call.mean, tile);
      rstds.Write(call.rstd, tile);
    });
  });
  Fence();
}

void RunNarrowBackward(const Backward& call, RowRange rows, const ColumnSums& sums) {
  WithElementTypes<BF16, F16>(call, [&](auto x, auto, auto y) {
    using X = decltype(x);
    using Y = decltype(y);
    RowTerms terms{};
    ForEachTile(rows, call.width, [&](const Tile& tile) {
      if (!call.rms) terms.means.Read(call.mean, tile);
      terms.rstds.Read(call.rstd, tile);
      (call.rms ? SumRows<X, Y, true> : SumRows<X, Y, false>)(call, tile, terms, sums);
      WriteGradient<X, Y>(call, tile, terms);
    });
  });
}

}  // namespace deepnorm::cpu::DEEPNORM_ISA
