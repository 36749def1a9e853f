# PYTHON=python3   use that environment as it is, with no set-up and no network
# BACKEND=cpu      build one variant only (cpu or cuda)
# JOBS=4           compilers at a time (default: one per core)
# DEBUG=1          define GK_DEBUG in the CUDA sources
# GEMM_KERNELS_CAPABILITIES=9.0   compile for that GPU only
# ARGS="-k moe"    passed on to pytest, the demo or the benchmark

ifeq ($(origin PYTHON),command line)
SETUP :=
else
PYTHON := .venv/bin/python
SETUP := .venv/ready
endif

OPTIONS = $(if $(BACKEND),--backend $(BACKEND)) $(if $(JOBS),--jobs $(JOBS))
BUILD = $(PYTHON) -m tools.build $(OPTIONS) $(if $(filter 1,$(DEBUG)),--debug)
SCRIPTS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
C_SOURCES = $(shell find $(wildcard gemm-kernels torch-ext examples tests benchmarks) -type f \
	-regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')

.PHONY: demo build test test-architectures bench release test-release lint format setup clean

demo: build
	PYTHONPATH=. $(PYTHON) examples/demo.py $(ARGS)

build: $(SETUP)
	$(BUILD)

test: build
	$(PYTHON) -m pytest $(ARGS)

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
