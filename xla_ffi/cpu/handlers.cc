#include "common/handlers.h"

#include "cpu/launch.h"

namespace deepnorm {
namespace {

// Handlers run on the pool's own threads, so waiting for it could deadlock. This thread works too,
// and whichever thread finishes the last task completes the future.
template <class Decode>
ffi::Future Run(ffi::ThreadPool& pool, Decode decode) {
  ffi::Promise promise;
  ffi::Future future(promise);
  std::shared_ptr<cpu::Job> job;
  const ffi::Error error = Guarded([&] {
    const auto call = decode();
    CheckOwnKernelTypes(call);
    job = std::make_shared<cpu::Job>(call, pool.num_threads());
  });
  if (error.failure()) {
    promise.SetError(error);
    return future;
  }
  try {
    for (int64_t worker = 1; worker < job->workers(); ++worker) {
      pool.Schedule([job, promise, worker]() mutable {
        if (job->Work(worker)) promise.SetAvailable();
      });
    }
  } catch (const std::bad_alloc&) {
    // The workers that did start share all the tasks.
  }
  if (job->Work(0)) promise.SetAvailable();
  return future;
}

ffi::Future RunForward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                       float epsilon, ffi::ThreadPool pool) {
  return Run(pool, [&] { return DecodeForward({operands, results}, alpha, epsilon); });
}

template <auto kDecode>
ffi::Future RunBackward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                        ffi::ThreadPool pool) {
  return Run(pool, [&] { return kDecode({operands, results}, alpha); });
}

ffi::Future RunBlockForward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
                            std::string_view buffers, float gain, int32_t threshold, float epsilon,
                            ffi::ThreadPool pool) {
  return Run(pool, [&] {
    return DecodeBlockForward({operands, results}, alpha, epsilon, {buffers, gain, threshold});
  });
}

ffi::Future RunBlockBackward(ffi::RemainingArgs operands, ffi::RemainingRets results, float alpha,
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
