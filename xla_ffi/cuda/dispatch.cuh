// Host code that picks a kernel's types and geometry, and launches it.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/calls.h"
#include "cuda/rows.cuh"

namespace deepnorm::cuda {

__host__ __device__ constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline void Check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status));
  }
}

inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  Check(cudaGetDevice(&device), "cudaGetDevice");
  Check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

// How many blocks of a kernel the device runs at once.
template <class Kernel>
int64_t ResidentBlocks(Kernel kernel, int threads) {
  int each = 0;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, 0),
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  return int64_t{each} * DeviceAttribute(cudaDevAttrMultiProcessorCount);
}

// Every kernel strides over its items, so there may be more of them than a grid has blocks.
template <class Kernel, class... Args>
void LaunchKernel(Kernel kernel, int64_t items, int threads, cudaStream_t stream, Args... args) {
  cudaLaunchConfig_t config{};
  config.gridDim.x = std::min<int64_t>(items, DeviceAttribute(cudaDevAttrMaxGridDimX));
  config.blockDim.x = threads;
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kernel, args...), "cudaLaunchKernelEx");
}

// Calls f(X{}, Gx{}, N), with the largest pack that the width and the arrays' addresses allow.
template <class F>
void WithPacks(const Call& call, std::initializer_list<const void*> arrays, F f) {
  const bool aligned = std::all_of(arrays.begin(), arrays.end(), [](const void* array) {
    return reinterpret_cast<uintptr_t>(array) % 16 == 0;
  });
  WithElementTypes<__nv_bfloat16, __half>(call, [&](auto x, auto gx) {
    constexpr int kFull = 16 / sizeof(gx);
    if (aligned && call.width % kFull == 0) return f(x, gx, std::integral_constant<int, kFull>{});
    return f(x, gx, std::integral_constant<int, 1>{});
  });
}

// The smallest team whose registers hold a row, and the block that it runs in.
template <int N>
struct Geometry {
  explicit Geometry(int64_t width) : on_chip(width <= kMaxBlock * kPacksOnChip<N> * N) {
    while (team.size < kMaxBlock && team.size * kPacksOnChip<N> * N < width) team.size *= 2;
    threads = std::max(team.size, kMinBlock);
  }
  int rows_per_block() const { return threads / team.size; }

  bool on_chip;
  Team team{1};
  int threads;
};

}  // namespace deepnorm::cuda
