// How the kernels move rows through the cache.
//
// The first pass over a row leaves what later passes need in scratch, so each array crosses memory
// once. A tile of narrow rows goes through each pass together, so that one row's horizontal sums
// and square root overlap with its neighbours'. The later passes prefetch the next tile, which
// keeps memory busy while they compute.
#pragma once

#include "cpu/dispatch.h"
#include "cpu/rows.h"

namespace deepnorm::cpu {
namespace {

constexpr int64_t kMaxTileRows = 16;

// A wider row would leave the cache again before its turn came.
constexpr int64_t kMaxPrefetchWidth = 1 << 15;

// Past this much traffic, the outputs would not stay in cache for their reader anyway.
constexpr int64_t kMinStreamedBytes = 12 << 20;

// A row that starts inside a cache line has ragged ends to store apart, which it must outweigh.
constexpr int64_t kMinRaggedStreamedWidth = 512;

// A pass is compiled alone, with all that it calls: inlined into one function, they spill
// registers.
#define DEEPNORM_PASS __attribute__((noinline, flatten))

// The rows [first, first + count) of a group. In a scratch line they start `stride` floats apart.
struct Tile {
  int64_t group, first, count, stride, capacity;
};

// A full tile's rows are a multiple of kMultiple. A scratch line must hold that many.
template <int kMultiple = 1, class F>
void ForEachTile(RowRange rows, int64_t width, F f) {
  const int64_t stride = (width + kLanes - 1) / kLanes * kLanes;
  const int64_t capacity = Min(kMaxTileRows, LineFloats(width) / stride / kMultiple * kMultiple);
  for (int64_t first = rows.begin; first < rows.end; first += capacity) {
    f(Tile{rows.group, first, Min(capacity, rows.end - first), stride, capacity});
  }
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

// Prefetches an array's next tile, if there is an array and such a tile. A prefetch cannot fault,
// so the last ones may pass the array's end.
template <class T>
class NextTile {
 public:
  NextTile(const Call& call, const void* array, Tile tile) : row_bytes_(call.width * sizeof(T)) {
    const int64_t row = tile.first + tile.capacity;
    if (array && row < call.groups * call.rows && call.width <= kMaxPrefetchWidth)
      first_ = reinterpret_cast<const char*>(Row<T>(array, row, call.width));
  }

  // For a loop over this tile's row r.
  auto Prefetcher(int64_t r) const {
    return [first = first_, offset = r * row_bytes_](int64_t column) {
      if (!first) return;
      asm volatile("");  // Without it, GCC finds that this has no effect, and drops its calls.
      for (size_t byte = 0; byte < kStep * sizeof(T); byte += 64)
        __builtin_prefetch(first + offset + column * sizeof(T) + byte);
    };
  }

 private:
  const char* first_ = nullptr;
  int64_t row_bytes_;
};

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
