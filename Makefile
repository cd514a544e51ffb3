# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
MKDOCS ?= build
H100 := build/h100
# The newest JAX needs Python 3.12 or later.
NEWEST_PYTHON ?= $(shell prefix=$$(pyenv prefix $$(pyenv latest 3 2>/dev/null) 2>/dev/null) && echo $$prefix/bin/python || echo $(PYTHON))
RUN := $(VENV)/bin/python -m
NATIVE_SOURCES := pyproject.toml CMakeLists.txt $(shell find xla_ffi -type f)
CXX_FILES = $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# With ccache and one name for the compiler, pip's builds and the tests' share their objects.
export CXX
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)

.PHONY: demo test test-slow test-h100 lint docs notebooks h100-environment
.PHONY: bench bench-memory-kept chart bench-gpu-bytes cuda-kernels
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo  ## FILE names the text to train on.
	@$(RUN) examples.train $(if $(FILE),"$(FILE)") $(ARGS)

test: $(VENV)/installed-test
	$(RUN) pytest -n auto $(ARGS)

test-slow: $(VENV)/installed-dev  ## Sanitizers, other compilers, installs, notebooks and real models.
	$(RUN) pytest -n auto --dist loadfile -m slow $(ARGS)

test-h100: h100-environment  ## Compiles for an H100, with nvcc but no card.
	$(H100)/bin/python -m pytest -n auto -m h100 $(ARGS)

lint: $(VENV)/installed-dev
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

docs: $(VENV)/installed-docs  ## Builds the site in build/site. MKDOCS=serve shows it in a browser.
	NO_MKDOCS_2_WARNING=1 $(RUN) mkdocs $(MKDOCS)

bench: $(VENV)/installed-bench
	$(RUN) benchmarks.kernels $(ARGS)
	$(RUN) benchmarks.block
	$(RUN) benchmarks.pre_norm
	$(RUN) benchmarks.norms
	$(RUN) benchmarks.step
	$(RUN) benchmarks.threads
	$(RUN) benchmarks.per_token
	$(RUN) benchmarks.compile_time

bench-memory-kept:  ## The same, with glibc keeping freed memory, which removes most page faults.
	MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=16000000000 \
	  $(MAKE) bench ARGS="--out build/benchmarks/memory-kept $(ARGS)"

chart: $(VENV)/installed-bench  ## Draws the README's chart from the last runs of those two.
	$(RUN) benchmarks.chart

bench-gpu-bytes: h100-environment
	$(H100)/bin/python -m benchmarks.gpu_shapes
	$(H100)/bin/python -m benchmarks.gpu_bytes $(ARGS)
	$(H100)/bin/python -m benchmarks.compile_time --target h100

cuda-kernels: h100-environment  ## Checks their spills, barriers and accesses, with no card.
	$(H100)/bin/python -m benchmarks.cuda_kernels $(ARGS)

notebooks: $(VENV)/installed-dev  ## Runs them at full size, and stores their outputs.
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter-execute --inplace notebooks/*.ipynb

# Apart from $(VENV), because JAX looks for a card wherever its CUDA plugin is installed.
h100-environment:
	@$(MAKE) --silent $(H100)/installed-h100 VENV=$(H100) PYTHON=$(NEWEST_PYTHON) \
	  PIP_ARGS="-C cmake.define.JAX_DEEPNORM_CUDA=ON $(PIP_ARGS)"

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Python code comes from this directory, so only a native change needs a new install.
$(VENV)/installed-%: $(NATIVE_SOURCES) | $(VENV)/bin/python
	$(RUN) pip install --quiet ".[$*]" $(PIP_ARGS)
	@touch $@ $(if $(filter dev,$*),$(addprefix $(VENV)/installed-,demo test bench docs))
