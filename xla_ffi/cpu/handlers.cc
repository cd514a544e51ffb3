#include "common/handlers.h"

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

ffi::Error RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                      float epsilon, ffi::ThreadPool pool) {
  return Run(pool, [&] { return DecodeForward({operands, results}, alpha, epsilon); });
}

template <auto kDecode>
ffi::Error RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                       ffi::ThreadPool pool) {
  return Run(pool, [&] { return kDecode({operands, results}, alpha); });
}

ffi::Error RunBlockForward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                           std::string_view buffers, float gain, int32_t threshold, float epsilon,
                           ffi::ThreadPool pool) {
  return Run(pool, [&] {
    return DecodeBlockForward({operands, results}, alpha, epsilon, {buffers, gain, threshold});
  });
}

ffi::Error RunBlockBackward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                            std::string_view buffers, float gain, int32_t threshold,
                            ffi::ThreadPool pool) {
  return Run(pool, [&] {
    return DecodeBlockBackward({operands, results}, alpha, {buffers, gain, threshold});
  });
}

XLA_FFI_DEFINE_HANDLER(kBlockForward, RunBlockForward,
                       BindBlock().Attr<float>("epsilon").Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kBlockBackward, RunBlockBackward, BindBlock().Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kForward, RunForward,
                       BindBuffers().Attr<float>("epsilon").Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kBackward, RunBackward<DecodeBackward>,
                       BindBuffers().Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kBackwardFromOutput, RunBackward<DecodeBackwardFromOutput>,
                       BindBuffers().Ctx<ffi::ThreadPool>());

}  // namespace

Handlers CpuHandlers() {
  return {{"fwd", kForward},
          {"bwd", kBackward},
          {"bwd_from_output", kBackwardFromOutput},
          {"fwd_block", kBlockForward},
          {"bwd_block", kBlockBackward}};
}

}  // namespace deepnorm
