// The CPU kernels, and the choice of instruction set. Each runs a range of one group's rows or
// columns, on the calling thread.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace deepnorm::cpu {

// Rows are numbered through all groups.
struct RowRange {
  int64_t group, begin, end;
};

// A range of columns in all of one group's rows.
struct ColumnRange {
  int64_t group, begin, end;
};

// All that the backward needs to know of a row as a whole: mean(t) and mean(t*n).
struct RowMeans {
  float t, tn;
};

// Where a backward's sums over rows go, `width` floats each. Null for one that is not wanted.
struct ColumnSums {
  float* to[kSums];
};

// A sum over rows adds up at most this many rows in float32.
constexpr int64_t kRowsPerChunk = 32;

// Narrow rows are taken in tiles of up to this many elements, which stay in the L1 cache.
constexpr int64_t kTileElements = 1024;

// Scratch space is a few lines, each of which holds a tile or a row, and starts on a cache line.
// The forward has h, and the backward 1/gamma, n, t, and two for each sum's total in float64.
// Dropout's mask comes first, with room to run past the line's end. A vector may be read from any
// column, so the last line has such room too.
constexpr int64_t kScratchEndFloats = 16;
constexpr int64_t kForwardScratchLines = 1, kBackwardScratchLines = 3, kScratchLinesPerSum = 2;
static constexpr int64_t LineFloats(int64_t width) {
  return (width < kTileElements ? kTileElements : width + 15) / 16 * 16;
}

static constexpr int64_t MaskFloats(const Call& call) {
  return call.extras.row_keys ? LineFloats(call.width) + 64 : 0;
}

using ForwardKernel = void(const Forward& call, RowRange rows, float* scratch);
// Overwrites the sums with those over these rows alone.
using BackwardKernel = void(const Backward& call, RowRange rows, float* scratch, ColumnSums sums);
// The backward in two steps, for up to kRowsPerChunk very wide rows of a bare call. Neither needs
// scratch.
using RowMeansKernel = RowMeans(const Backward& call, int64_t row);
using ColumnsKernel = void(const Backward& call, ColumnRange columns, const RowMeans* of_each_row);

struct Kernels {
  const char* instruction_set;
  ForwardKernel* forward;
  BackwardKernel* backward;
  RowMeansKernel* row_means;
  ColumnsKernel* backward_columns;
};

// clang-format off
namespace baseline { extern const Kernels kKernels; }
// These are for x86-64 only.
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
// clang-format on

// The best set for this processor, or the one that JAX_DEEPNORM_CPU_ISA names.
const Kernels& SelectedKernels();

}  // namespace deepnorm::cpu
