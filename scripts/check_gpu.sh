#!/usr/bin/env bash
# Tests, sanitizes and times both GPU backends on a machine with an NVIDIA card.
#
#   scripts/check_gpu.sh [--rehearse] [step...]
#
# With no step named, it runs the four quick ones. Each answer is added to $OUT/report.md as it
# comes, and all other output to $OUT/log.txt.
#
#   answers      Checks "xla" and "cuda" on each way through the kernels.
#   sanitize     Runs those cases under compute-sanitizer's memcheck, racecheck and synccheck. A tool
#                passes only if it finds no fault but a deliberate one, which proves it was attached.
#   bandwidth    Gives each norm's share of a copy's bandwidth, forward and backward.
#   training     Times a Transformer's training step.
#
# These are longer:
#
#   self-check                          Runs `python -m jax_deepnorm`.
#   test-xla, test-cuda                 Run the tests of numbers and transforms.
#   memcheck, racecheck, synccheck      Run one of the sanitizer's tools, with more time.
#   bench-float32, -bfloat16, -float16  Give the bandwidth at seven widths, beside PyTorch's.
#   models                              Times the Transformer with each form of norm.
#   models-short, models-wide           Time a few with 4,096 tokens, or 8,192 of width 4096.
#   profile                             Gives ncu's bandwidth and occupancy for each kernel.
#
# It needs no network. The machine must have nvcc, CMake and compute-sanitizer, and a python3 (or
# $PYTHON) with jax and its CUDA plugin, flax, optax, equinox, scikit-build-core, pybind11, pytest,
# pytest-xdist, hypothesis, filelock and flatbuffers. Only bench-* needs torch, and only profile ncu.
#
# --rehearse needs nvcc but no card. It runs the steps at small sizes on stand-ins on the CPU, without
# the sanitizer or ncu.
set -euo pipefail
script=$(realpath "$0")
OUT=$(realpath -m "${OUT:-$(dirname "$script")/../build/gpu/results}")
cd "$(dirname "$script")/.."

quick_steps=(answers sanitize bandwidth training)
long_steps=(self-check test-xla test-cuda memcheck racecheck synccheck
  bench-float32 bench-bfloat16 bench-float16 models models-short models-wide profile)
# In seconds. The quick steps' limits leave 100 of eight minutes to the build.
declare -A limits=([answers]=90 [sanitize]=110 [bandwidth]=70 [training]=110)
long_limit=480
declare -A questions=(
  [answers]="Are both backends right?"
  [sanitize]="Does the sanitizer find anything?"
  [bandwidth]="What share of a copy's bandwidth does each norm reach?"
  [training]="What does a whole training step take?"
)
python=${PYTHON:-python3}

# The CUDA kernels for this card alone, and only the baseline kernels for the CPU.
build() {
  local stamp=$site/built
  [[ -e $stamp && -z $(find pyproject.toml CMakeLists.txt xla_ffi -newer "$stamp") ]] && return
  rm -rf "$site"
  CUDAARCHS=$architecture-real CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) "$python" -m pip install \
    --no-index --no-build-isolation --no-deps --no-cache-dir --target "$site" . \
    -C cmake.define.JAX_DEEPNORM_CUDA=ON -C cmake.define.TARGETS_X86_64=OFF >&2
  touch "$stamp"
}

# Runs pytest on these backends. Only its failures and its last line go into the report.
tests() {
  local backends=$1 hardware=--hardware=cuda
  shift
  if $rehearse; then
    hardware= backends=${backends/xla/gpu_jnp}
  fi
  "$python" -m pytest -q -n auto --maxprocesses 12 $hardware --implementation="$backends" \
    -m "not huge" "$@" | tee >(cat >&2) |
    sed -n -u -e 's/^\(FAILED\|ERROR\).*/- `&`/p' -e '$s/^/\n/p'
}

as_code() {
  echo '```'
  local status=0
  "$@" || status=$?
  echo '```'
  return $status
}

# What a step prints is Markdown.
run_step() {
  local rehearsal=() sizes=() device=cuda
  local profiler=(ncu --clock-control none --section SpeedOfLight --section Occupancy)
  if $rehearse; then
    rehearsal=(--rehearse) sizes=(--tokens 128 --width 128) device=cpu profiler=()
  fi
  local sanitize=("$python" -m scripts.sanitize "${rehearsal[@]}" --architecture "$architecture")
  local bandwidth=("$python" -m benchmarks.gpu.bandwidth "${rehearsal[@]}")
  local dropout="With bias and dropout"
  local few=(--dtypes bfloat16 --forms LayerNorm RMSNorm layer --modes Training "$dropout")
  transformers() {
    "$python" -m benchmarks.gpu.times "${rehearsal[@]}" --kinds Transformer \
      --norms jnp default cuda "$@" "${sizes[@]}"
  }
  # These have every test that takes a backend. Others import Keras, which the machine may lack.
  local suite=(tests/numerics tests/transforms tests/backends tests/api/test_api.py)
  case $1 in
    build) build ;;
    answers) tests xla,cuda tests/backends/test_card.py tests/numerics/test_known_faults.py ;;
    sanitize) "${sanitize[@]}" memcheck racecheck synccheck ;;
    bandwidth) "${bandwidth[@]}" --widths 1024 4096 --dtypes float32 bfloat16 ;;
    training)
      transformers --dtypes bfloat16 --forms LayerNorm --modes Training
      echo
      transformers --dtypes bfloat16 --forms layer --modes "$dropout" ;;
    self-check) JAX_DEEPNORM_IMPLEMENTATION=$device as_code "$python" -m jax_deepnorm ;;
    test-xla) tests xla,gpu_grad "${suite[@]}" ;;
    test-cuda) tests cuda "${suite[@]}" ;;
    memcheck | racecheck | synccheck) "${sanitize[@]}" "$1" ;;
    bench-*) "${bandwidth[@]}" --torch --dtypes "${1#bench-}" ;;
    models)
      transformers --dtypes bfloat16 mixed --forms LayerNorm RMSNorm layer pre-rms adaLN \
        --norms jnp default cuda save=output ;;
    models-short) transformers "${few[@]}" --tokens 4096 ;;
    models-wide) transformers "${few[@]}" --tokens 8192 --width 4096 ;;
    profile) # Autotuning would launch kernels of its own.
      XLA_FLAGS=--xla_gpu_autotune_level=0 as_code "${profiler[@]}" "$python" -m benchmarks.gpu.once ;;
  esac
}

say() { echo "$*" | tee -a "$OUT/report.md"; }

fail() {
  echo "error: $*" >&2
  exit 2
}

# Runs a step within its limit, and says how it ended.
attempt() {
  local start=$SECONDS status=0 limit=${limits[$1]:-$long_limit}
  timeout --kill-after 5 "$limit" bash -euo pipefail -c "run_step $1" 2>>"$OUT/log.txt" |
    tee -a "$OUT/report.md" || status=$?
  case $status in
    0) say $'\n'"\`$1\` passed, in $((SECONDS - start)) s." ;;
    124 | 137) say $'\n'"\`$1\` FAILED: it was stopped after $limit s." ;;
    *) say $'\n'"\`$1\` FAILED with status $status. See log.txt." ;;
  esac
  return $status
}

rehearse=false
if [[ ${1:-} == --rehearse ]]; then
  rehearse=true
  shift
fi
for step in "$@"; do
  [[ " ${quick_steps[*]} ${long_steps[*]} " == *" $step "* ]] ||
    fail "there is no step '$step'. The steps are: ${quick_steps[*]} ${long_steps[*]}"
done
(($#)) || set -- "${quick_steps[@]}"
command -v nvcc >/dev/null || fail "nvcc is not on PATH"

if $rehearse; then
  card="A rehearsal on the CPU, whose figures mean nothing" architecture=90 limits=()
  export JAX_PLATFORMS=cpu
else
  ask() { nvidia-smi --id=0 --query-gpu="$1" --format=csv,noheader; }
  card=$(ask name,driver_version) || fail "no NVIDIA card was found. --rehearse runs without one."
  architecture=$(ask compute_cap | tr -d .)
  export JAX_PLATFORMS=cuda,cpu # So that JAX fails, and does not fall back to the CPU.
fi
site=$PWD/build/gpu/site-$architecture
# The tests' workers share the card, and so does PyTorch in the benchmark.
export XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONUNBUFFERED=1
export JAX_COMPILATION_CACHE_DIR=$PWD/build/gpu/compiled # The steps share programs and autotuning.
export OUT python site rehearse architecture
export -f build tests as_code run_step

mkdir -p "$OUT"
versions=$("$python" -c "
import importlib.metadata, platform
print(*(f'{n} {importlib.metadata.version(n)},' for n in ('jax', 'flax')), 'Python', platform.python_version())")
say "# jax_deepnorm $(git describe --always --dirty 2>/dev/null || true) on a GPU"
say $'\n'"$card; $versions; nvcc $(nvcc --version | sed -n 's/.*, V//p')."
if [[ ${BUILD:-true} != false ]]; then
  attempt build
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
fi
failed=0
for step in "$@"; do
  say $'\n'"## ${questions[$step]:-$step}"$'\n'
  attempt "$step" || failed=1
done
say
echo "The report is $OUT/report.md"
exit $failed
