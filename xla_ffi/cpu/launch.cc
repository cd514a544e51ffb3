#include "cpu/launch.h"

#include <algorithm>
#include <new>
#include <thread>

namespace deepnorm::cpu {
namespace {

ResultPages PagesOf(const Call& call, void* result, DType type) {
  return {result, call.groups * call.rows, call.width * SizeOf(type)};
}

int64_t Workers(const Split& split, int64_t threads) {
  return std::clamp<int64_t>(threads, 1, split.tasks);
}

}  // namespace

Job::Job(const Forward& call, int64_t threads, Spare* spare)
    : call_(call),
      split_(call),
      workers_(Workers(split_, threads)),
      results_{PagesOf(call, call.y, call.y_type), PagesOf(call, call.h, call.x_type)} {
  Allocate(call, kForwardScratchLines, 0, spare);
}

Job::Job(const Backward& call, int64_t threads, Spare* spare)
    : call_(call),
      split_(call),
      workers_(Workers(split_, threads)),
      results_{PagesOf(call, call.dx, call.x_type), PagesOf(call, call.dgx, call.gx_type)},
      sums_{{call.dbeta, call.dgamma, call.dalphas, call.dbias, call.dscale}} {
  for (float* sum : sums_.to) {
    if (sum) ++sum_count_, AdviseHugePages(sum, call.groups * call.width * sizeof(float));
  }
  if (!split_.row_tasks) {
    Allocate(call, kBackwardScratchLines + kScratchLinesPerSum * sum_count_,
             split_.slices_per_group > 1 ? split_.slices * sum_count_ : 0, spare);
  }
}

void Job::Allocate(const Call& call, int64_t scratch_lines, int64_t partial_lines, Spare* spare) {
  const int64_t line = LineFloats(call.width);
  scratch_floats_ = MaskFloats(call) + scratch_lines * line + kScratchEndFloats;
  const int64_t bytes = (workers_ * scratch_floats_ + partial_lines * line) * sizeof(float);
  if (spare && bytes <= int64_t{sizeof(*spare)}) {
    memory_ = spare->floats;
    return;
  }
  allocated_.reset(memory_ = static_cast<float*>(operator new(bytes, kAlignment)));
  AdviseHugePages(memory_, bytes);
}

RowRange Job::Rows(const Call& call, int64_t slice) const {
  const int64_t group = slice / split_.slices_per_group, index = slice % split_.slices_per_group;
  return {group, group * call.rows + Cut(call.rows, split_.slices_per_group, index),
          group * call.rows + Cut(call.rows, split_.slices_per_group, index + 1)};
}

void Job::Populate(int64_t begin_slice, int64_t end_slice) const {
  const Call& call = std::visit([](const Call& each) -> const Call& { return each; }, call_);
  const int64_t begin = Rows(call, begin_slice).begin, end = Rows(call, end_slice - 1).end;
  for (const ResultPages& result : results_) result.Populate(begin, end);
}

// A line for each sum that is wanted.
float* Job::PartialSums(int64_t slice, int64_t width) const {
  return memory_ + workers_ * scratch_floats_ + slice * sum_count_ * LineFloats(width);
}

void Job::RunSlice(int64_t slice, float* scratch) {
  if (const auto* call = std::get_if<Forward>(&call_)) {
    return kernels_.forward(*call, Rows(*call, slice), scratch);
  }
  const Backward& call = *std::get_if<Backward>(&call_);
  if (split_.row_tasks) {
    const int64_t begin = slice % split_.slices_per_group * kSliceColumns;
    const int64_t end = std::min(begin + kSliceColumns, call.width);
    return kernels_.backward_columns(call, {slice / split_.slices_per_group, begin, end},
                                     row_means_);
  }
  ColumnSums sums = sums_;
  int64_t index = 0;
  for (float*& sum : sums.to) {
    if (!sum) continue;
    sum = split_.slices_per_group == 1
              ? sum + slice * call.width
              : PartialSums(slice, call.width) + index++ * LineFloats(call.width);
  }
  kernels_.backward(call, Rows(call, slice), scratch, sums);
  if (split_.slices_per_group > 1) MergePartialSums(call, slice);
}

// The sums form a fixed binary tree, whose error grows with the logarithm of the slices. Whoever
// finishes the second half of a pair adds it and goes on up, so no thread is left to add them all.
void Job::MergePartialSums(const Backward& call, int64_t slice) {
  const int64_t width = call.width, line = LineFloats(width), count = split_.slices_per_group;
  const int64_t group = slice / count, first = group * count;
  for (int64_t step = 1; step < count; step *= 2) {
    const int64_t left = first + (slice - first) / (2 * step) * (2 * step), right = left + step;
    if (right >= first + count) continue;
    if (!half_ready_[right].exchange(true)) return;
    float* to = PartialSums(left, width);
    const float* from = PartialSums(right, width);
    for (int64_t sum = 0; sum < sum_count_; ++sum, to += line, from += line) {
      for (int64_t i = 0; i < width; ++i) to[i] += from[i];
    }
  }
  int64_t index = 0;
  for (float* sum : sums_.to) {
    if (sum) std::copy_n(PartialSums(first, width) + index++ * line, width, sum + group * width);
  }
}

// The rows that this waits for are already running, so it cannot deadlock.
void Job::FindRowMeans() {
  for (int64_t row = rows_started_++; row < split_.row_tasks; row = rows_started_++) {
    row_means_[row] = kernels_.row_means(*std::get_if<Backward>(&call_), row);
    ++rows_finished_;
  }
  while (rows_finished_ < split_.row_tasks) std::this_thread::yield();
}

// Each worker starts in a stretch of its own, and then helps others from the far ends of theirs.
// Threads that took neighbouring tasks would fault the same huge page, and each clear all of it.
void Job::Work(int64_t worker) noexcept {
  if (split_.row_tasks) FindRowMeans();
  float* scratch = memory_ + worker * scratch_floats_;
  const int64_t tasks = split_.tasks, home = Cut(tasks, workers_, worker);
  const auto run = [&](int64_t task) {
    if (claimed_[task] || claimed_[task].exchange(true)) return false;
    const int64_t begin = Cut(split_.slices, tasks, task),
                  end = Cut(split_.slices, tasks, task + 1);
    if (!split_.row_tasks) Populate(begin, end);
    for (int64_t slice = begin; slice < end; ++slice) RunSlice(slice, scratch);
    ++tasks_finished_;
    return true;
  };
  for (int64_t task = home; task < tasks && run(task);) ++task;
  for (int64_t back = 1; back < tasks; ++back) run((home + tasks - back) % tasks);
}

void Job::Wait() const noexcept {
  while (tasks_finished_ < split_.tasks) std::this_thread::yield();
}

}  // namespace deepnorm::cpu
