# Each target sets up what it needs, in .venv/ and build/.

PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := $(shell find kernels -name '*.h' -o -name '*.cuh' -o -name '*.cpp')
DEMO_BUNDLE := build/SmolLM2-135M-Instruct

export PATH := $(CURDIR)/$(BIN):$(PATH)
# pip compiles no bytecode, since most modules are never imported. Python must cache the others.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-machine test-fleet test-ros test-tools machine-tools fleet-tools ros other-versions sanitize lint types format lock

install: .venv/.edgespec

demo: install $(DEMO_BUNDLE)/manifest.json
	$(BIN)/python -m benchmarks.demo $(DEMO_BUNDLE)

# The tests demand a build without warnings, and would otherwise compile the library again.
test:
	$(MAKE) -j 3 --output-sync --no-print-directory test-tools lint other-versions fleet-tools \
	  NATIVE_FLAGS='--config-settings cmake.define.EDGESPEC_WERROR=ON'
	$(BIN)/pytest -q -n 2 --dist worksteal $(PYTEST_FLAGS)

test-all: machine-tools ros
	$(MAKE) test PYTEST_FLAGS=--exhaustive

test-machine: install machine-tools
	$(BIN)/pytest -q -s --exhaustive tests/service/test_machine.py

test-fleet: install machine-tools fleet-tools
	$(BIN)/pytest -q -s --exhaustive tests/service/test_fleet.py

test-ros: install ros
	$(BIN)/pytest -q --exhaustive tests/ros

fleet-tools: build/fleet/.installed

ros: .venv/.locked
	scripts/install-ros.sh

test-tools:
	scripts/install-test-tools.sh

machine-tools:
	scripts/install-test-tools.sh --machine

other-versions: .venv/.locked
	scripts/install-other-versions.sh

sanitize: install
	scripts/sanitize.sh address,undefined
	scripts/sanitize.sh thread

lint: install types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

types: .venv/.locked
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install -q torch==2.13.0 '.[export,cuda,onnxruntime,serve,kit,bench,dev]'
	{ echo '# The development environment, for Python 3.11 or later. Written by `make lock`.'; \
	  build/lock/bin/pip freeze --exclude edgespec | sed 's/+cpu$$//'; } > requirements.lock

.venv/.locked: requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "The pinned environment needs Python 3.11 or later; try: make PYTHON=python3.11"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements.lock
	@touch $@

.venv/.edgespec: .venv/.locked pyproject.toml kernels/CMakeLists.txt $(NATIVE_SOURCES) $(wildcard jetson/*)
	$(BIN)/pip install -q --no-deps --no-build-isolation --config-settings build-dir=build/native \
	  $(NATIVE_FLAGS) -e .
	@touch $@

# After test-tools, which fetches the lists of Debian's packages.
build/fleet/.installed: scripts/install-fleet-tools.sh | .venv/.locked test-tools
	scripts/install-fleet-tools.sh

$(DEMO_BUNDLE)/manifest.json: | .venv/.edgespec
	$(BIN)/edgespec export HuggingFaceTB/SmolLM2-135M-Instruct -o $(DEMO_BUNDLE)
