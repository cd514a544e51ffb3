// The two ways in which the backward's rows reach a thread. They have the same methods.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/dropout.cuh"
#include "cuda/sums.cuh"

namespace deepnorm::cuda {

// The first three are early: they give a row's two sums. The late ones are needed only after that.
enum Input { kStream, kGx, kDy, kDh, kXAgain, kGxAgain, kInputs };

// `types` is a call or a share.
template <class Types>
__host__ __device__ DType TypeOf(int input, const Backward& call, const Types& types) {
  if (input == kDy || (input == kStream && call.y)) return types.y_type;
  return input == kGx || input == kGxAgain ? types.gx_type : types.x_type;
}

struct Inputs {
  explicit Inputs(const Backward& call) {
    arrays[kStream] = StreamOf(call);
    if (call.kind == CallKind::kBranch) arrays[kGx] = call.gx;
    arrays[kDy] = call.dy, arrays[kDh] = call.dh;
    if (call.dalphas) arrays[kXAgain] = call.x;
    if (call.dscale) arrays[kGxAgain] = call.gx;
    for (int input = 0; input < kInputs; ++input) {
      cells_before[input] = cells;
      if (arrays[input]) cells += kPack * SizeOf(TypeOf(input, call, call)) / sizeof(float4);
    }
  }

  int column_bytes() const { return cells * sizeof(float4) / kPack; }

  const void* arrays[kInputs] = {};      // Null for those that the call does not read.
  int cells = 0, cells_before[kInputs];  // That one pack of each takes in shared memory.
};

// Rows that a block's teams take in turns. All teams take as many turns, some with no row.
struct Run {
  // This team's, so many turns from now.
  __device__ Span Own(int turns) const {
    const int offset = team + turns * teams;
    const bool active = offset < left;
    return {first.group, first.row + active * offset, first.origin, active * first.columns};
  }

  __device__ void Advance() { first.row += teams, left -= teams; }

  Span first;
  int left, teams, team;
};

struct Scalars {
  __device__ Scalars(const Backward& call, int64_t row)
      : mean(call.mean ? __ldg(call.mean + row) : 0),
        rstd(__ldg(call.rstd + row)),
        key(call.extras, row) {}
  float mean, rstd;
  RowKey key;
};

// Loads each input when it is needed. Registers have no room for any before that, so the L2 cache
// is asked for them.
template <class Format, class Plan>
class DirectFeed {
 public:
  __device__ DirectFeed(const Plan& call, const Run&, int) : call_(call) {}

  __device__ Scalars AwaitEarly(const Run&, const Share<Format>& share) const {
    share.Prefetch(call_.dy, share.y_type);
    if (call_.dh) share.Prefetch(call_.dh, share.x_type);
    return {call_, share.span.row};
  }

  // Gives a function from k to the k-th pack.
  __device__ auto Fetch(Input input, const Share<Format>& share) const {
    Stored stored[kMaxPacks] = {};
    if (input != kGx || call_.from_inputs()) {
      share.FetchAll(call_.inputs.arrays[input], TypeOf(input, call_, share), stored);
    }
    return [=](int k) { return stored[k]; };
  }

  __device__ void ReleaseEarly(const Run& run, const Share<Format>& share) const {
    if (call_.prefetch && run.Own(1).columns) {
      const int64_t ahead = run.teams * call_.width;
      share.Prefetch(call_.inputs.arrays[kStream], TypeOf(kStream, call_, share), ahead);
      if (call_.from_inputs()) share.Prefetch(call_.gx, share.gx_type, ahead);
    }
  }

  __device__ void AwaitLate() const {}
  __device__ void ReleaseLate(const Run&) const {}

 private:
  const Plan& call_;
};

// Copies all inputs into shared memory, one or two turns ahead, which takes no registers. So memory
// is at work while the thread computes. A thread reads only what it copied, and needs no barrier.
//
// Each turn commits two groups of copies, even empty ones: the early inputs', and the late ones'.
template <class Format, class Plan>
class StagedFeed {
 public:
  __device__ StagedFeed(const Plan& call, const Run& run, int lane)
      : call_(call),
        lane_(lane),
        stage_(call.cells, threadIdx.x),
        step_((call.geometry.stages - 1) * call.inputs.cells * call.geometry.team.packs),
        next_(call, run.Own(0).row) {
#pragma unroll 1
    for (int turn = 0; turn < call.geometry.stages; ++turn) {
      CopyEarly(run.Own(turn));
      CopyLate(run.Own(turn));
    }
  }

  __device__ Scalars AwaitEarly(const Run& run, const Share<Format>&) {
    const Scalars now = next_;
    next_ = {call_, run.Own(1).row};
    AwaitOldest();
    return now;
  }

  __device__ auto Fetch(Input input, const Share<Format>& share) const {
    return [this, input, &share](int k) {
      Stored stored{};
      ForEachCell(input, share, k, [&](int word, int64_t, const float4& cell) {
        const float4 value = cell;
        memcpy(stored.words + word, &value, sizeof(value));
      });
      return stored;
    };
  }

  __device__ void ReleaseEarly(const Run& run, const Share<Format>&) const {
    CopyEarly(run.Own(call_.geometry.stages));
  }

  __device__ void AwaitLate() const { AwaitOldest(); }
  __device__ void ReleaseLate(const Run& run) { CopyLate(run.Own(call_.geometry.stages)); }

 private:
  // Calls f(word, offset, cell) for each access of 16 bytes to the k-th pack.
  template <class F>
  __device__ void ForEachCell(Input input, const Share<Format>& share, int k, F f) const {
    const DType type = TypeOf(input, call_, share);
    Cells cells = stage_;
    cells += call_.inputs.cells_before[input] * share.packs;
    share.ForEachAccess(type, k, [&](int word, int64_t offset) {
      f(word, offset, cells[type == DType::kF32 ? 2 * k + word / kQuad : k]);
    });
  }

  __device__ void Copy(Input input, Span span) const {
    const Share<Format> share(call_, span, call_.geometry.team, lane_);
    const auto* array = static_cast<const char*>(call_.inputs.arrays[input]);
#pragma unroll
    for (int k = 0; k < kMaxPacks; ++k) {
      ForEachCell(input, share, k, [&](int, int64_t offset, float4& cell) {
        __pipeline_memcpy_async(&cell, array + offset, sizeof(cell));
      });
    }
  }

  __device__ void CopyEarly(Span span) const {
    Copy(kStream, span);
    if (call_.from_inputs()) Copy(kGx, span);
    Copy(kDy, span);
    __pipeline_commit();
  }

  __device__ void CopyLate(Span span) {
    if (call_.dh) Copy(kDh, span);
    if (call_.dalphas) Copy(kXAgain, span);
    if (call_.dscale) Copy(kGxAgain, span);
    __pipeline_commit();
    stage_ += step_, step_ = -step_;
  }

  __device__ void AwaitOldest() const {
    call_.geometry.stages == 1 ? __pipeline_wait_prior(1) : __pipeline_wait_prior(3);
  }

  const Plan& call_;
  const int lane_;
  Cells stage_;
  int step_;  // To the other stage, if there are two.
  Scalars next_;
};

// For a kernel that holds its sums. A card's code knows this, and so has only one of the feeds.
__device__ inline bool IsStaged([[maybe_unused]] const BackwardGeometry& geometry) {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ >= 10 * kFirstToCopyAhead;
#else
  return geometry.stages;
#endif
}

}  // namespace deepnorm::cuda
