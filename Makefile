# Each target sets up what it needs, in $(VENV) or under build/.
PYTHON ?= python3
VENV ?= .venv
MKDOCS ?= build
H100 := build/h100
NEWEST := build/newest
OLDEST := build/oldest
MODELS := build/models
FLOORS := jax==0.8.1 ml_dtypes==0.5.4 equinox==0.13.0 keras==3.11.0
# The newest JAX needs Python 3.12 or later.
NEWEST_PYTHON ?= $(shell prefix=$$(pyenv prefix $$(pyenv latest 3 2>/dev/null) 2>/dev/null) && echo $$prefix/bin/python || echo $(PYTHON))
QUICK := not (slow or release or huge or models)
RUN := $(VENV)/bin/python -m
NATIVE_SOURCES := pyproject.toml CMakeLists.txt $(wildcard toolchain/*.*) $(shell find xla_ffi -type f)
CXX_FILES = $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# With ccache and one name for the compiler, pip's builds and the tests' share their objects.
export CXX
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)

.PHONY: demo test test-slow test-h100 test-newest test-release lint docs notebooks
.PHONY: h100-environment newest-environment oldest-environment models-environment
.PHONY: bench bench-fuse bench-memory-kept chart bench-gpu-bytes
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo  ## FILE names the text to train on.
	@$(RUN) examples.train $(if $(FILE),"$(FILE)") $(ARGS)

test: $(VENV)/installed-test
	$(RUN) pytest -n auto $(ARGS)

test-slow: $(VENV)/installed-dev  ## Every backend's numbers, large arrays and the sanitizers.
	$(RUN) pytest -n auto -m "slow and not release and not huge" $(ARGS)

test-h100: h100-environment  ## Compiles for an H100, with nvcc but no card.
	$(H100)/bin/python -m pytest -n auto -m h100 $(ARGS)

# The second run has the autodiff that JAX will make its default.
test-newest: newest-environment
	$(NEWEST)/bin/python -m pytest -n auto -m "versioned and $(QUICK)"
	JAX_REMAT3=1 JAX_CUSTOM_VJP3=1 $(NEWEST)/bin/python -m pytest -n auto -m "autodiff and $(QUICK)"

test-release: $(VENV)/installed-release newest-environment oldest-environment models-environment
	$(RUN) pytest -n auto --dist loadfile -m release $(ARGS)
	$(MODELS)/bin/python -m pytest -n auto -m models tests/fuse
	$(OLDEST)/bin/python -m pytest -n auto -m "versioned and $(QUICK)"
	$(NEWEST)/bin/python -m pytest -n auto -m "versioned and slow and not huge"

lint: $(VENV)/installed-dev
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

docs: $(VENV)/installed-docs  ## Builds the site in build/site. MKDOCS=serve shows it in a browser.
	NO_MKDOCS_2_WARNING=1 $(RUN) mkdocs $(MKDOCS)

bench: $(VENV)/installed-bench
	$(RUN) benchmarks.cpu.times $(ARGS)
	$(RUN) benchmarks.cpu.step
	$(RUN) benchmarks.cpu.threads
	$(RUN) benchmarks.compile_time

bench-memory-kept:  ## `bench`, with glibc keeping freed memory, which removes most page faults.
	MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=16000000000 $(MAKE) bench

bench-fuse: models-environment
	$(MODELS)/bin/python -m benchmarks.cpu.fused_models $(ARGS)
	$(MODELS)/bin/python -m benchmarks.cpu.fused_blocks $(ARGS)
	$(MODELS)/bin/python -m benchmarks.cpu.fused_eagerly

chart: $(VENV)/installed-bench  ## Draws the README's chart from the last runs of bench and bench-memory-kept.
	$(RUN) benchmarks.cpu.chart

bench-gpu-bytes: h100-environment
	$(H100)/bin/python -m benchmarks.gpu.traffic $(ARGS)
	$(H100)/bin/python -m benchmarks.compile_time --target h100

notebooks: $(VENV)/installed-release  ## Runs them at full size, and stores their outputs.
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter-execute --inplace notebooks/*.ipynb

# Separate from $(VENV), because JAX looks for a card wherever its CUDA plugin is installed. Nothing
# runs its CPU kernels, so they are built in the quickest way.
h100-environment:
	@CUDAARCHS=90 $(MAKE) --silent $(H100)/installed-h100 VENV=$(H100) PYTHON=$(NEWEST_PYTHON) \
	  PIP_ARGS="$(PIP_ARGS) -C cmake.define.JAX_DEEPNORM_CUDA=ON \
	  -C cmake.define.TARGETS_X86_64=OFF -C cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"

newest-environment:
	@$(NEWEST_PYTHON) -c "import sys; assert sys.version_info >= (3, 12), 'the newest JAX needs 3.12'"
	@$(MAKE) --silent $(NEWEST)/installed-test VENV=$(NEWEST) PYTHON=$(NEWEST_PYTHON)

oldest-environment:
	@$(MAKE) --silent $(OLDEST)/installed-test VENV=$(OLDEST) PIP_ARGS="$(PIP_ARGS) $(FLOORS)"

# keras-hub's own requirements would bring TensorFlow, which only its tokenizers use.
models-environment:
	@$(MAKE) --silent $(MODELS)/installed-models VENV=$(MODELS)
	@$(MODELS)/bin/python -m pip install --quiet --no-deps "keras-hub==0.32.*"

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Python code comes from this directory, so only a native change needs a new install.
$(VENV)/compiled: $(NATIVE_SOURCES) | $(VENV)/bin/python
	$(RUN) pip install --quiet --no-deps . $(PIP_ARGS)
	@touch $@

# pip adds only what the extra needs. `pip show` fails if our package is missing, so that pip never
# looks for it on PyPI.
$(VENV)/installed-%: $(VENV)/compiled
	@$(RUN) pip show --quiet jax_deepnorm
	$(RUN) pip install --quiet "jax_deepnorm[$*]" $(PIP_ARGS)
	@touch $@ $(if $(filter dev release,$*),$(addprefix $(VENV)/installed-,demo test docs dev))
