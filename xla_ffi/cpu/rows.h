// Loads, stores and loops over one row, with its conversions and its ragged end taken care of.
#pragma once

#include "cpu/vectors.h"

namespace deepnorm::cpu {
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Max(int64_t a, int64_t b) { return a < b ? b : a; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) {
  return (a + multiple - 1) / multiple * multiple;
}

// How much of a vector lies inside the row.
struct Whole {};
struct Tail {
  int64_t count;
};

template <class T>
using Stored = decltype(Narrow(Floats{}, T{}));

template <class T>
inline Floats Load(const T* from, Whole = {}) {
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof(stored));
  return Widen(stored, T{});
}

// Lanes past the row's end read as zero.
template <class T>
inline Floats Load(const T* from, Tail lanes) {
  Stored<T> stored;
  LoadBytes(stored, from, lanes.count * sizeof(T));
  return Widen(stored, T{});
}

template <class T>
inline void Store(T* to, Floats v, Whole = {}) {
  const Stored<T> stored = Narrow(v, T{});
  std::memcpy(to, &stored, sizeof(stored));
}

template <class T>
inline void Store(T* to, Floats v, Tail lanes) {
  StoreBytes(to, Narrow(v, T{}), lanes.count * sizeof(T));
}

// A whole, aligned vector that is stored past the cache.
struct Streamed : Whole {};

template <class T>
inline void Store(T* to, Floats v, Streamed) {
  Stream(to, Narrow(v, T{}));
}

template <class T, class Lanes>
inline void StorePair(T* to, Floats first, Floats second, Lanes lanes) {
  Store(to, first, lanes), Store(to + kLanes, second, lanes);
}

#if defined(DEEPNORM_NARROWS_PAIRS)
template <class Lanes>
inline void StorePair(BF16* to, Floats first, Floats second, Lanes lanes) {
  Store(reinterpret_cast<float*>(to), NarrowPair(first, second, BF16{}), lanes);
}
#endif

inline Floats ZeroPastEnd(Floats v, Whole) { return v; }
inline Floats ZeroPastEnd(Floats v, Tail lanes) {
  Ints index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index < static_cast<int32_t>(lanes.count) ? v : Floats{};
}

// The loops take this many columns at a time, and call prefetch(column) once for each such step.
constexpr int64_t kStep = 4 * kLanes;

inline constexpr auto kNoPrefetch = [](int64_t) {};

struct Columns {
  int64_t begin, end;
};

// Calls f(column, lanes) for each vector of a few columns.
template <class Prefetch, class F>
inline void ForTheRest(Columns columns, Prefetch prefetch, F f) {
  auto [i, end] = columns;
  if (i == end) return;
  prefetch(i);
  for (; i + kLanes <= end; i += kLanes) f(i, Whole{});
  if (i < end) f(i, Tail{end - i});
}

// Calls f(column, lanes) for each vector.
template <class Prefetch, class F>
inline void ForEachVector(Columns columns, Prefetch prefetch, F f) {
  auto [i, end] = columns;
  for (; i <= end - kStep; i += kStep) {
    prefetch(i);
    f(i, Whole{}), f(i + kLanes, Whole{}), f(i + 2 * kLanes, Whole{}), f(i + 3 * kLanes, Whole{});
  }
  ForTheRest({i, end}, prefetch, f);
}

// A row to write, unless it is null, and what to make of a value first.
template <class T, class Finish>
struct Output {
  T* row;
  Finish finish;

  int64_t FirstOnCacheLine(int64_t column) const {
    return row ? column + -reinterpret_cast<uintptr_t>(row + column) % 64 / sizeof(T) : column;
  }
};

template <class T, class Finish>
inline Output<T, Finish> OutputTo(T* row, Finish finish) {
  return {row, finish};
}

// For a row that is not null.
template <class T>
inline auto OutputTo(T* row) {
  if (!row) __builtin_unreachable();
  return OutputTo(row, [](Floats value, int64_t, auto) { return value; });
}

// Writes make(column, lanes) to each output. One output gets a whole step before the next, because
// streaming stores are several times slower if others come between those of a cache line.
template <class Prefetch, class Make, class... Outputs>
inline void WriteRow(Columns columns, bool streamed, Prefetch prefetch, Make make,
                     Outputs... outputs) {
  const int64_t end = columns.end;
  int64_t i = columns.begin;
  const auto by_steps = [&](auto lanes) {
    for (; i <= end - kStep; i += kStep) {
      prefetch(i);
      const int64_t j = i + kLanes, k = j + kLanes, l = k + kLanes;
      const Floats a = make(i, lanes), b = make(j, lanes), c = make(k, lanes), d = make(l, lanes);
      const auto write = [&](auto to) {
        if (!to.row) return;
        StorePair(to.row + i, to.finish(a, i, lanes), to.finish(b, j, lanes), lanes);
        StorePair(to.row + k, to.finish(c, k, lanes), to.finish(d, l, lanes), lanes);
      };
      (write(outputs), ...);
    }
  };
  const auto one = [&](int64_t j, auto lanes) {
    const Floats value = make(j, lanes);
    const auto write = [&](auto to) {
      if (to.row) Store(to.row + j, to.finish(value, j, lanes), lanes);
    };
    (write(outputs), ...);
  };
  if (streamed) {  // The arrays start on a line, so all are on one where the narrowest is.
    ((i = Max(i, Min(end, outputs.FirstOnCacheLine(columns.begin)))), ...);
    ForTheRest({columns.begin, i}, prefetch, one);
    by_steps(Streamed{});
    // A row such as 96 floats may end in whole lines that make no step. Were they stored as usual,
    // each would be read first.
    constexpr int64_t kLine = ((sizeof(*outputs.row) == 2) || ...) ? 32 : 16;
    for (; kLine < kStep && i + kLine <= end; i += kLine) {
      prefetch(i);
      const auto write = [&](auto to) {
        for (int64_t j = i; to.row && j < i + kLine; j += kLanes)
          Store(to.row + j, to.finish(make(j, Whole{}), j, Whole{}), Streamed{});
      };
      (write(outputs), ...);
    }
  } else {
    by_steps(Whole{});
  }
  ForTheRest({i, end}, prefetch, one);
}

struct Sums {
  double first, second;

  void operator+=(Sums other) { first += other.first, second += other.second; }
};

// The most columns that are summed in float32, so that the error does not grow with a row's width.
constexpr int64_t kChunkColumns = 1024;

// An accumulator takes a run of about this many vectors, and is then added to a total. Equal terms
// all round the same way, so twice as many could move a result by 1e-6.
constexpr int64_t kRunVectors = 16;

// Calls add(column, lanes, first, second) for each vector of a chunk, and totals the accumulators.
template <class Prefetch, class F>
inline Sums SumAlongChunk(Columns columns, Prefetch prefetch, F add) {
  int64_t i = columns.begin;
  Floats first{}, second{};
  do {
    const int64_t end = Min(columns.end, i + kRunVectors * kStep);
    Floats a0{}, a1{}, a2{}, a3{}, b0{}, b1{}, b2{}, b3{};
    for (; i <= end - kStep; i += kStep) {
      prefetch(i);
      add(i, Whole{}, a0, b0);
      add(i + kLanes, Whole{}, a1, b1);
      add(i + 2 * kLanes, Whole{}, a2, b2);
      add(i + 3 * kLanes, Whole{}, a3, b3);
    }
    ForTheRest({i, end}, prefetch, [&](int64_t j, auto lanes) { add(j, lanes, a0, b0); });
    first += (a0 + a1) + (a2 + a3), second += (b0 + b1) + (b2 + b3);
    i = end;
  } while (i < columns.end);
  const QuadFloats a = FoldToQuad(first), b = FoldToQuad(second);
  const QuadFloats both = QuadFloats{a[0], b[0], a[1], b[1]} + QuadFloats{a[2], b[2], a[3], b[3]};
  const QuadFloats sums = both + QuadFloats{both[2], both[3], both[0], both[1]};
  return {sums[0], sums[1]};
}

template <class F>
inline Sums SumAlongRow(int64_t width, F add) {
  Sums total{};
  for (int64_t i = 0; i < width; i += kChunkColumns)
    total += SumAlongChunk({i, Min(width, i + kChunkColumns)}, kNoPrefetch, add);
  return total;
}

}  // namespace
}  // namespace deepnorm::cpu
