#!/usr/bin/env bash
# On a machine with an NVIDIA GPU and the CUDA toolkit: builds the kernels, runs the common suite
# and compute-sanitizer, and benchmarks. JAX_CUDA picks JAX's CUDA extra.
set -euo pipefail
cd "$(dirname "$0")/.."

for tool in nvidia-smi nvcc compute-sanitizer; do
  command -v "$tool" >/dev/null || { echo "error: $tool is not on PATH" >&2; exit 1; }
done

python3 -m venv build/gpu
python=build/gpu/bin/python
$python -m pip install ".[test,bench]" "jax[${JAX_CUDA:-cuda13}]" -C cmake.define.JAX_DEEPNORM_CUDA=ON

# PyTorch shares the card in the benchmark.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
$python -m jax_deepnorm
$python -m pytest --hardware=cuda -m "not slow"

# XLA's own allocator would hide an overrun inside one of its large blocks.
for tool in memcheck racecheck synccheck; do
  XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=deepnorm --report-api-errors no \
    $python -m pytest --hardware=cuda --implementation=cuda \
    -k "ordinary_inputs or change_strategy or tail_lanes or save_output or many_large_groups"
done

$python -m benchmarks.kernels --device cuda
