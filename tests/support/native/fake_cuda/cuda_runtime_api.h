// A stand-in for the CUDA runtime, with which the host's compiler builds and runs the real kernels.
#pragma once

#include <cstddef>

using cudaStream_t = struct FakeStream*;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxGridDimX };

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

// The launch after the next `skip` fails.
extern "C" __attribute__((visibility("default"))) void fake_cuda_fail_launch(int skip);
