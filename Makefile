# PYTHON=python3   use that environment as it is, with no set-up and no network
# BACKEND=cpu      build one variant only (cpu or cuda)
# FAMILIES=gemm    build only these families, and those that they include
# CAPABILITIES=9.0 compile for these GPUs only; GEMM_KERNELS_CAPABILITIES does the same
# JOBS=4           compilers or tests at a time (default: one per core)
# DEBUG=1          define GK_DEBUG in the CUDA sources
# ARGS="-k moe"    passed on to pytest, the demo or the benchmark

ifeq ($(origin PYTHON),command line)
SETUP :=
else
PYTHON := .venv/bin/python
SETUP := .venv/ready
endif

# Not from the environment, where such common names may mean something else.
given = $(if $(filter command line,$(origin $1)),$($1))
ifneq ($(call given,CAPABILITIES),)
override GEMM_KERNELS_CAPABILITIES := $(CAPABILITIES)
export GEMM_KERNELS_CAPABILITIES
endif
ifneq ($(and $(call given,FAMILIES),$(filter release test-release,$(MAKECMDGOALS))),)
$(error a release holds every family; leave FAMILIES out)
endif

OPTIONS = $(if $(BACKEND),--backend $(BACKEND)) $(if $(JOBS),--jobs $(JOBS))
BUILD_OPTIONS = $(OPTIONS) $(if $(filter 1,$(DEBUG)),--debug) \
	$(if $(call given,FAMILIES),--families "$(FAMILIES)")
BUILD = $(PYTHON) -m tools.build $(strip $(BUILD_OPTIONS))
HAS_XDIST = $(shell $(PYTHON) -c "import xdist; print('yes')" 2>/dev/null)
PARALLEL = $(if $(HAS_XDIST),-n $(or $(JOBS),$(shell nproc) --maxprocesses 8) --dist worksteal)
SCRIPTS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
C_SOURCES = $(shell find $(wildcard gemm-kernels torch-ext examples tests benchmarks) -type f \
	-regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')

.PHONY: demo build test test-emulated test-architectures bench release test-release lint format setup clean

demo: $(SETUP)
	$(PYTHON) -m tools.demo $(strip $(BUILD_OPTIONS))
	$(PYTHON) examples/demo.py $(ARGS)

build: $(SETUP)
	$(BUILD)

test: build
	$(PYTHON) -m pytest $(or $(ARGS),$(PARALLEL))

test-emulated: $(SETUP)
	$(PYTHON) -m tools.emulator $(if $(JOBS),--jobs $(JOBS)) $(call given,FAMILIES)
	$(PYTHON) -m pytest --emulated $(or $(ARGS),$(if $(filter 1,$(JOBS)),,$(PARALLEL)))

test-architectures: build
	$(PYTHON) -m tests.models.sweep $(if $(JOBS),--jobs $(JOBS)) $(ARGS)

bench: build
	$(PYTHON) -m benchmarks $(ARGS)

release: $(SETUP)
	$(PYTHON) -m tools.release $(OPTIONS)

test-release: release
	$(if $(JOBS),MAX_JOBS=$(JOBS)) $(PYTHON) -m pytest tests/packaging/release $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	@PATH="$(SCRIPTS):$$PATH" clang-format --dry-run --Werror $(C_SOURCES)
	$(BUILD) --strict

format: $(SETUP)
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format
	@PATH="$(SCRIPTS):$$PATH" clang-format -i $(C_SOURCES)
	$(PYTHON) -m tools.sources

setup: $(SETUP)

clean:
	rm -rf build dist .cache

.venv/ready: requirements.txt requirements-dequantizers.txt tools/environment.py
	python3 tools/environment.py
	touch $@
