#!/usr/bin/env bash
# Tests, sanitizes, times and profiles the GPU paths on a machine with an NVIDIA card.
#
#   scripts/check_gpu.sh [--rehearse] [step...]
#
# It needs no network, and uses the packages that $PYTHON (python3) already has, which
# docs/internals/cuda.md lists. Each step builds the kernels if it must, is stopped before ten minutes
# have passed, and leaves its results in $OUT (build/gpu/results). With no step named, all of them run.
# --rehearse needs no card: it runs the same commands on the CPU, without NVIDIA's run-time tools.
set -euo pipefail
script=$(realpath "$0")
OUT=$(realpath -m "${OUT:-$(dirname "$script")/../build/gpu/results}")
cd "$(dirname "$script")/.."

steps=(self-check test-xla test-cuda memcheck racecheck synccheck
  bench-float32 bench-bfloat16 bench-float16 models-xla models-cuda
  models-rms models-pre-rms models-pre-layer profile)
python=${PYTHON:-python3}
site=$PWD/build/gpu/site

build() {
  [[ -e $site/built && -z $(find pyproject.toml CMakeLists.txt xla_ffi -newer "$site/built") ]] && return
  rm -rf "$site"
  "$python" -m pip install --no-index --no-build-isolation --no-deps --no-cache-dir \
    --target "$site" . -C cmake.define.JAX_DEEPNORM_CUDA=ON
  touch "$site/built"
}

run_step() {
  local suite=(--hardware=cuda) device=cuda shapes=() sizes=() jnp=xla,gpu_grad kernels=(cuda cuda,save=output)
  local sanitizer=(compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=deepnorm --report-api-errors no)
  local profiler=(ncu --clock-control none --section SpeedOfLight --section Occupancy)
  if $rehearse; then
    suite=() device=cpu shapes=(--shapes small) sizes=(--tokens 128 --width 128) jnp=gpu_jnp,gpu_grad
    kernels=(none) sanitizer=() profiler=()
    export JAX_PLATFORMS=cpu
  else
    export JAX_PLATFORMS=cuda,cpu  # So that JAX fails, and does not fall back to the CPU.
  fi
  # The tests' workers share the card, and so does PyTorch in the benchmark.
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
  build
  case $1 in
    self-check) JAX_DEEPNORM_IMPLEMENTATION=$device "$python" -m jax_deepnorm ;;
    test-xla) "$python" -m pytest "${suite[@]}" -n auto --maxprocesses 8 --implementation=$jnp -k "${jnp/,/ or }" ;;
    test-cuda) "$python" -m pytest "${suite[@]}" -n auto --maxprocesses 8 --implementation=cuda -k cuda ;;
    *check) # XLA's own allocator would hide an overrun inside one of its large blocks.
      XLA_PYTHON_CLIENT_ALLOCATOR=platform "${sanitizer[@]}" "$python" -m pytest "${suite[@]}" --implementation=cuda \
        -k "cuda and (ordinary_inputs or through_xla or save_output or many_large_groups or very_wide or whole_vectors or test_dtypes)" ;;
    bench-*) "$python" -m benchmarks.kernels --device $device "${shapes[@]}" --dtypes "${1#bench-}" --out "$OUT/$1" ;;
    models-xla) "$python" -m benchmarks.gpu_times "${sizes[@]}" --forms layer --norms default save=output ;;
    models-rms | models-pre-*) "$python" -m benchmarks.gpu_times "${sizes[@]}" --forms "${1#models-}" --norms default "${kernels[0]}" ;;
    models-cuda) "$python" -m benchmarks.gpu_times "${sizes[@]}" --forms layer --norms "${kernels[@]}" ;;
    profile) # Autotuning would launch kernels of its own.
      XLA_FLAGS=--xla_gpu_autotune_level=0 "${profiler[@]}" "$python" -m benchmarks.once ;;
  esac
}

fail() { echo "error: $*" >&2; exit 2; }

rehearse=false
[[ ${1:-} == --rehearse ]] && { rehearse=true; shift; }
for step in "$@"; do
  [[ " ${steps[*]} " == *" $step "* ]] || fail "there is no step '$step'. The steps are: ${steps[*]}"
done
command -v nvcc >/dev/null || fail "nvcc is not on PATH"
$rehearse || nvidia-smi || fail "no NVIDIA card was found. --rehearse runs without one."
(($#)) || set -- "${steps[@]}"

mkdir -p "$OUT"
export OUT python site rehearse
export -f build run_step
failed=0
for step in "$@"; do
  SECONDS=0 verdict=passed
  timeout --kill-after 10 560 bash -euo pipefail -c "run_step $step" 2>&1 | tee "$OUT/$step.log" ||
    verdict="FAILED with status ${PIPESTATUS[0]}" failed=1
  echo "$step: $verdict, in $SECONDS s$($rehearse && echo ', rehearsed')" | tee -a "$OUT/summary.txt"
done
echo "The results are in $OUT. Status 124 means that a step ran out of time."
exit $failed
