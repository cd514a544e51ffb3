#include "cpu/launch.h"

#include <algorithm>
#include <new>
#include <thread>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace deepnorm::cpu {
namespace {

// Below this size, waking a thread costs more than it saves.
constexpr int64_t kMinSharedElements = 1 << 19;

constexpr int64_t kMinTaskElements = 1 << 16;

// Also the most partial sums that a backward call keeps.
constexpr int64_t kMaxTasks = 64;

// A backward slice writes a few rows of partial sums, which its own rows must outweigh.
constexpr int64_t kMinBackwardSliceRows = 8;

// A few rows this wide are shared by columns. That reads them twice, but their scratch and partial
// sums would not have stayed in cache either.
constexpr int64_t kMinWidthByColumns = 1 << 14;
constexpr int64_t kSliceColumns = 2048;

// Large outputs arrive as untouched memory, and faulting that in 4 KiB at a time costs more than
// the kernel does. This is only a hint, so failure is ignored.
void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

int64_t Elements(const Call& call) { return call.groups * call.rows * call.width; }

int64_t WantedTasks(const Call& call) {
  if (Elements(call) < kMinSharedElements) return 1;
  return std::min(Elements(call) / kMinTaskElements, kMaxTasks);
}

int64_t RowSlicesPerGroup(const Call& call, int64_t min_slice_rows) {
  return std::max<int64_t>(1,
                           std::min(WantedTasks(call) / call.groups, call.rows / min_slice_rows));
}

// Where part `index` begins when `total` items are cut into `parts` nearly equal ranges.
int64_t Cut(int64_t total, int64_t parts, int64_t index) {
  return total / parts * index + std::min(index, total % parts);
}

}  // namespace

Job::Job(const Forward& call, int64_t threads) : call_(call) {
  Plan(call, threads, RowSlicesPerGroup(call, 1));
  Allocate(call, kForwardScratchLines, 0);
  AdviseHugePages(call.y, Elements(call) * SizeOf(call.x_type));
  if (call.h) AdviseHugePages(call.h, Elements(call) * SizeOf(call.x_type));
}

Job::Job(const Backward& call, int64_t threads)
    : call_(call), sums_{{call.dbeta, call.dgamma, call.dalphas, call.dbias, call.dscale}} {
  for (float* sum : sums_.to) {
    if (sum) ++sum_count_, AdviseHugePages(sum, call.groups * call.width * sizeof(float));
  }
  if (call.width >= kMinWidthByColumns && call.groups * call.rows <= kRowsPerBlock &&
      IsBare(call) && !call.h) {
    row_tasks_ = call.groups * call.rows;
    Plan(call, threads, (call.width + kSliceColumns - 1) / kSliceColumns);
  } else {
    Plan(call, threads, RowSlicesPerGroup(call, kMinBackwardSliceRows));
    Allocate(call, kBackwardScratchLines + kScratchLinesPerSum * sum_count_,
             slices_per_group_ > 1 ? slices_ * sum_count_ : 0);
  }
  if (call.dx) AdviseHugePages(call.dx, Elements(call) * SizeOf(call.x_type));
  AdviseHugePages(call.dgx, Elements(call) * SizeOf(call.gx_type));
}

void Job::Plan(const Call& call, int64_t threads, int64_t slices_per_group) {
  slices_per_group_ = slices_per_group;
  slices_ = slices_per_group * call.groups;
  tasks_ = std::min(WantedTasks(call), slices_);
  workers_ = std::clamp<int64_t>(threads, 1, tasks_);
}

void Job::Allocate(const Call& call, int64_t scratch_lines, int64_t partial_lines) {
  const int64_t line = LineFloats(call.width);
  scratch_floats_ = MaskFloats(call) + scratch_lines * line;
  const int64_t bytes = (workers_ * scratch_floats_ + partial_lines * line) * sizeof(float);
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, bytes) != 0) throw std::bad_alloc();
  memory_.reset(static_cast<float*>(memory));
  AdviseHugePages(memory, bytes);
}

RowRange Job::Rows(const Call& call, int64_t slice) const {
  const int64_t group = slice / slices_per_group_, index = slice % slices_per_group_;
  return {group, group * call.rows + Cut(call.rows, slices_per_group_, index),
          group * call.rows + Cut(call.rows, slices_per_group_, index + 1)};
}

// A line for each sum that is wanted.
float* Job::PartialSums(int64_t slice, int64_t width) const {
  return memory_.get() + workers_ * scratch_floats_ + slice * sum_count_ * LineFloats(width);
}

void Job::RunSlice(int64_t slice, float* scratch) const {
  if (const auto* call = std::get_if<Forward>(&call_)) {
    return kernels_.forward(*call, Rows(*call, slice), scratch);
  }
  const Backward& call = *std::get_if<Backward>(&call_);
  if (row_tasks_) {
    const int64_t begin = slice % slices_per_group_ * kSliceColumns;
    const int64_t end = std::min(begin + kSliceColumns, call.width);
    return kernels_.backward_columns(call, {slice / slices_per_group_, begin, end}, row_means_);
  }
  ColumnSums sums = sums_;
  int64_t index = 0;
  for (float*& sum : sums.to) {
    if (!sum) continue;
    sum = slices_per_group_ == 1
              ? sum + slice * call.width
              : PartialSums(slice, call.width) + index++ * LineFloats(call.width);
  }
  kernels_.backward(call, Rows(call, slice), scratch, sums);
}

void Job::RunTask(int64_t task, float* scratch) {
  if (task < row_tasks_) {
    row_means_[task] = kernels_.row_means(*std::get_if<Backward>(&call_), task);
    return;
  }
  // Tasks start in order, so the awaited ones are already running, and this cannot deadlock.
  while (finished_ < row_tasks_) std::this_thread::yield();
  task -= row_tasks_;
  const int64_t end = Cut(slices_, tasks_, task + 1);
  for (int64_t slice = Cut(slices_, tasks_, task); slice < end; ++slice) RunSlice(slice, scratch);
}

// Pairwise, so that the error grows with the logarithm of the number of slices.
void Job::AddPartialSums(const Backward& call) const {
  const int64_t width = call.width, line = LineFloats(width);
  for (int64_t group = 0; group < call.groups; ++group) {
    const int64_t first = group * slices_per_group_;
    for (int64_t step = 1; step < slices_per_group_; step *= 2) {
      for (int64_t index = 0; index + step < slices_per_group_; index += 2 * step) {
        float* to = PartialSums(first + index, width);
        const float* from = PartialSums(first + index + step, width);
        for (int64_t sum = 0; sum < sum_count_; ++sum, to += line, from += line) {
          for (int64_t i = 0; i < width; ++i) to[i] += from[i];
        }
      }
    }
    int64_t index = 0;
    for (float* sum : sums_.to) {
      if (sum) std::copy_n(PartialSums(first, width) + index++ * line, width, sum + group * width);
    }
  }
}

bool Job::Work(int64_t worker) noexcept {
  float* scratch = memory_.get() + worker * scratch_floats_;
  const int64_t all_tasks = row_tasks_ + tasks_;
  for (int64_t task = started_++; task < all_tasks; task = started_++) {
    RunTask(task, scratch);
    if (++finished_ == all_tasks) {
      const auto* call = std::get_if<Backward>(&call_);
      if (call && !row_tasks_ && slices_per_group_ > 1) AddPartialSums(*call);
      return true;
    }
  }
  return false;
}

}  // namespace deepnorm::cpu
