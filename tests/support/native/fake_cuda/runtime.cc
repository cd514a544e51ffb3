// Each CUDA thread is a fiber. A warp runs as far as it can before the next one starts, so a
// missing barrier gives a wrong answer, and a barrier or shuffle that not all reach aborts.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

// A small device, so that small tests fill it and the kernels' stride loops run.
constexpr int kMultiprocessors = 5, kMaxGrid = 37, kMaxThreads = 1024, kWarp = 32;

enum class Stop { kShuffle, kBarrier, kEnd };

struct Fiber {
  void* registers[5];
  Stop stop;
  float offered, received;
  int distance;
  bool started;
};

std::mutex mutex;
Fiber fibers[kMaxThreads];
void* scheduler[5];
const std::function<void()>* body;
int launches_until_fault = -1;

void Require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "CUDA stand-in: %s\n", rule);
  std::abort();
}

// swapcontext makes a system call at each switch, which would dominate the tests' time.
__attribute__((noinline)) void Jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void Switch(void** from, void** to) {
  if (!__builtin_setjmp(from)) Jump(to);
}

void Yield(Stop stop) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  Switch(fiber.registers, scheduler);
}

void FiberMain() {
  for (;;) {
    (*body)();
    Yield(Stop::kEnd);
  }
}

__attribute__((noinline)) void Start(unsigned thread) {
  // The odd size keeps the tops of the stacks out of each other's cache sets.
  alignas(64) static char stacks[kMaxThreads][(64 << 10) + 448];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = sizeof(stacks[thread]);
  makecontext(&context, FiberMain, 0);
  fibers[thread].started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

Stop RunWarp(unsigned warp) {
  Fiber* lanes = fibers + warp * kWarp;
  for (;;) {
    for (int lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = warp * kWarp + lane;
      lanes[lane].started ? Switch(scheduler, lanes[lane].registers) : Start(threadIdx.x);
      Require(lanes[lane].stop == lanes[0].stop, "a warp diverged at a shuffle or a barrier");
    }
    if (lanes[0].stop != Stop::kShuffle) return lanes[0].stop;
    for (int lane = 0; lane < kWarp; ++lane) {
      lanes[lane].received = lanes[lane ^ lanes[lane].distance].offered;
    }
  }
}

void RunBlock() {
  const unsigned warps = blockDim.x / kWarp;
  const auto run = [&](unsigned i) { return RunWarp(blockIdx.x % 2 ? warps - 1 - i : i); };
  for (Stop stop = Stop::kBarrier; stop != Stop::kEnd;) {
    stop = run(0);
    for (unsigned i = 1; i < warps; ++i) Require(run(i) == stop, "a warp missed a barrier");
  }
}

}  // namespace

void __syncthreads() { Yield(Stop::kBarrier); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
  Require(mask == 0xffffffff && 0 < distance && distance < kWarp, "unsupported shuffle");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.distance = distance;
  Yield(Stop::kShuffle);
  return fiber.received;
}

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const std::lock_guard lock(mutex);
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const bool fault = launches_until_fault >= 0 && launches_until_fault-- == 0;
  if (fault || !config.stream || gridDim.x < 1 || gridDim.x > kMaxGrid || blockDim.x < 1 ||
      blockDim.x > kMaxThreads || blockDim.x % kWarp) {
    return cudaErrorInvalidConfiguration;
  }
  body = &thread;
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) RunBlock();
  return cudaSuccess;
}

void fake_cuda_fail_launch(int skip) {
  const std::lock_guard lock(mutex);
  launches_until_fault = skip;
}

const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMaxGridDimX ? kMaxGrid : kMultiprocessors;
  return cudaSuccess;
}
