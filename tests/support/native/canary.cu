// A kernel with one fault for each of compute-sanitizer's tools. A tool that does not report its
// fault was not watching this process's kernels.
#include <string_view>

namespace deepnorm::canary {

__global__ void WritesPastTheEnd(int* words) { words[threadIdx.x + 1] = 1; }

__global__ void Races(int* words) {
  __shared__ int shared[64];
  shared[threadIdx.x] = words[threadIdx.x];
  words[threadIdx.x] = shared[63 - threadIdx.x];
}

__global__ void SyncsOutsideItsMask(int* words) {
  const unsigned mask = __ballot_sync(0xffffffff, threadIdx.x < 16);
  if (threadIdx.x <= 16) __syncwarp(mask);
  words[threadIdx.x] = 1;
}

extern "C" void launch_canary(const char* name) {
  const std::string_view tool = name;
  int* words = nullptr;
  cudaMalloc(&words, 64 * sizeof(int));
  if (tool == "memcheck") WritesPastTheEnd<<<1, 64>>>(words);
  if (tool == "racecheck") Races<<<1, 64>>>(words);
  if (tool == "synccheck") SyncsOutsideItsMask<<<1, 32>>>(words);
  cudaDeviceSynchronize();
}

}  // namespace deepnorm::canary
