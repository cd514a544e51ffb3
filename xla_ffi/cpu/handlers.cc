#include "common/handlers.h"

#include "common/first_targets.h"
#include "cpu/launch.h"

namespace deepnorm {
namespace {

// Handlers run on the pool's own threads, so waiting for a queued helper could deadlock. This
// thread takes every task that is left, and waits only for those that are already running.
template <class Decode>
ffi::Error Run(ffi::ThreadPool& pool, Decode decode) {
  return Guarded([&] {
    const auto call = decode();
    CheckOwnKernelTypes(call);
    if (cpu::Split(call).tasks == 1) {
      cpu::Job::Spare spare;
      return cpu::Job(call, 1, &spare).Work(0);
    }
    const auto job = std::make_shared<cpu::Job>(call, pool.num_threads());
    try {
      for (int64_t worker = 1; job->HasWorkFor(worker); ++worker)
        pool.Schedule([job, worker] { job->Work(worker); });
    } catch (const std::bad_alloc&) {
      // The workers that did start share all the tasks.
    }
    job->Work(0);
    job->Wait();
  });
}

ffi::Error RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view buffers, float alpha, float factor, int32_t threshold,
                      float epsilon, ffi::ThreadPool pool) {
  return Run(pool, [&] {
    return DecodeForward({operands, results}, {buffers, alpha, factor, threshold}, epsilon);
  });
}

ffi::Error RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view buffers, float alpha, float factor, int32_t threshold,
                       ffi::ThreadPool pool) {
  return Run(pool, [&] {
    return DecodeBackward({operands, results}, {buffers, alpha, factor, threshold});
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(CpuForward, RunForward, BindForward().Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(CpuBackward, RunBackward, BindBackward().Ctx<ffi::ThreadPool>());

Handlers CpuHandlers() { return WithFirstTargets<CpuForward, CpuBackward>(); }

}  // namespace deepnorm
