// How the kernels move rows through the cache.
//
// The first pass over a row leaves what later passes need in scratch, so each array crosses memory
// once. The passes take a tile at a time, which is a few narrow rows or a strip of a wide one.
// Narrow rows go together so that one's horizontal sums and square root overlap with another's.
// Wide rows are cut so that reading and writing take short turns: memory is quickest when it does
// both at once. Each pass also prefetches a part of the tile that will be read next.
#pragma once

#include "cpu/dispatch.h"
#include "cpu/rows.h"

namespace deepnorm::cpu {
namespace {

constexpr int64_t kMaxTileRows = 16;

// In elements. What lies further ahead would leave the cache again before its turn came.
constexpr int64_t kMaxPrefetchDistance = 1 << 15;

// Past this much traffic, the outputs would not stay in cache for their reader anyway.
constexpr int64_t kMinStreamedBytes = 12 << 20;

// A row that starts inside a cache line has ragged ends to store apart, which it must outweigh.
constexpr int64_t kMinRaggedStreamedWidth = 512;

// A pass is compiled alone, with all that it calls: inlined into one function, they spill
// registers. Its references are __restrict, or it would read all their fields again for each row.
#define DEEPNORM_PASS __attribute__((noinline, flatten))

// Some columns of a group's rows [first, first + count).
struct Tile {
  int64_t group, first, count;
  Columns columns;
  int64_t stride;   // In a scratch line, the rows start this many floats apart.
  int64_t to_next;  // The tile that is read next starts this many elements after this one.
};

// Cuts a range of rows into tiles. A full tile's rows are a multiple of `multiple`, and a scratch
// line must hold that many.
struct Tiling {
  Tiling(RowRange rows, int64_t width, int64_t multiple = 1)
      : rows(rows),
        width(width),
        stride(RoundUp(width, kLanes)),
        capacity(Min(kMaxTileRows, LineFloats(width) / stride / multiple * multiple)) {}

  Tile At(int64_t first, Columns columns, int64_t to_next) const {
    return {rows.group, first, Min(capacity, rows.end - first), columns, stride, to_next};
  }
  Tile WholeRowsAt(int64_t first) const { return At(first, {0, width}, capacity * width); }

  RowRange rows;
  int64_t width, stride, capacity;
};

// A row's strips are nearly equal, and all but the last are a multiple of dropout's longest step.
inline int64_t StripColumns(int64_t width) {
  if (width <= kChunkColumns) return width;
  const int64_t strips = RoundUp(width, kChunkColumns) / kChunkColumns;
  return RoundUp(width, strips * 4 * kStep) / strips;
}

// Calls read(tile) on all of a row's columns, in order, and then write(tile) on them all. A strip
// is written just before the next row's takes its place in scratch.
template <class Read, class Write>
void ReadAndWriteInTurns(RowRange rows, int64_t width, Read read, Write write) {
  const Tiling tiling(rows, width);
  const int64_t strip = StripColumns(width), capacity = tiling.capacity;
  // A row that starts inside a cache line is written whole, or each strip would have ragged ends.
  const bool is_even = width % 32 == 0;
  int64_t first = rows.begin;
  for (; first < rows.end; first += capacity) {
    for (int64_t begin = 0; begin < width; begin += strip) {
      const Columns columns{begin, Min(begin + strip, width)};
      if (first > rows.begin && (is_even || begin == 0))
        write(tiling.At(first - capacity, is_even ? columns : Columns{0, width}, capacity * width));
      read(tiling.At(first, columns, capacity * strip));
    }
  }
  write(tiling.WholeRowsAt(first - capacity));
}

template <class T>
const T* Row(const void* array, int64_t row, int64_t width) {
  return static_cast<const T*>(array) + row * width;
}

template <class T>
T* Row(void* array, int64_t row, int64_t width) {
  return static_cast<T*>(array) + row * width;
}

template <class T>
const T* RowIfAny(const void* array, int64_t row, int64_t width) {
  return array ? Row<T>(array, row, width) : nullptr;
}

// Prefetches an array's next tile, if the call has that array and such a tile. A prefetch cannot
// fault, so the last ones may pass the array's end.
template <class T>
class NextTile {
 public:
  NextTile() = default;  // It prefetches nothing.
  NextTile(const Call& call, const void* array, const Tile& tile)
      : row_bytes_(call.width * sizeof(T)) {
    const int64_t next = tile.first * call.width + tile.to_next;
    if (array && next < call.groups * call.rows * call.width &&
        tile.to_next <= kMaxPrefetchDistance)
      first_ = reinterpret_cast<const char*>(static_cast<const T*>(array) + next);
  }

  // For an array that either of two passes may prefetch.
  NextTile OnlyIf(bool is_this_pass) const { return is_this_pass ? *this : NextTile(); }

  // For a loop over this tile's row r.
  auto Prefetcher(int64_t r) const {
    return [first = first_, offset = r * row_bytes_](int64_t column) {
      if (__builtin_expect(!first, false)) return;
      asm volatile("");  // Without it, GCC finds that this has no effect, and drops its calls.
      for (size_t byte = 0; byte < kStep * sizeof(T); byte += 64)
        __builtin_prefetch(first + offset + column * sizeof(T) + byte);
    };
  }

 private:
  const char* first_ = nullptr;
  int64_t row_bytes_ = 0;
};

template <class First, class Second>
auto Both(First first_prefetcher, Second second_prefetcher) {
  return [=](int64_t column) { first_prefetcher(column), second_prefetcher(column); };
}

// A streaming store saves reading the line that it overwrites, but must fill the whole line.
template <class T>
bool ShouldStream(const Call& call, int64_t arrays, const void* output) {
  const int64_t row_bytes = call.width * sizeof(T);
  return arrays * call.groups * call.rows * row_bytes >= kMinStreamedBytes &&
         (row_bytes % 64 == 0 || call.width >= kMinRaggedStreamedWidth) &&
         reinterpret_cast<uintptr_t>(output) % 64 == 0;
}

}  // namespace
}  // namespace deepnorm::cpu
