PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --durations 25 --durations-min 0
CYCLES_FILE := tests/programs/test_cycles.py
SELF_CONTAINED := tests/sim tests/fuzz

# With it, every daemon, command and sandbox of the tests would compile Berth anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-self-contained bytecode test-vm test-programs soak seeds setup test-packages real-programs test-servers lint docs bench lock

demo: setup
	$(BIN)/berth demo

test: export SELECTION := -m "not slow"
test-all: export CYCLES ?= 10
test test-all: $(VENV)/installed
	$(MAKE) --jobs 3 --output-sync --no-print-directory real-programs test-servers lint bytecode test-self-contained
	$(PYTEST) --numprocesses 3 --dist worksteal $(addprefix --ignore ,$(SELF_CONTAINED) $(CYCLES_FILE) tests/soak) $(SELECTION)
	$(if $(SELECTION),,$(PYTEST) --numprocesses 3 $(CYCLES_FILE))
	$(PYTEST) tests/soak $(SELECTION)

# These need nothing of the host, so they run while its packages are installed.
test-self-contained: $(VENV)/installed
	$(PYTEST) $(SELF_CONTAINED) $(SELECTION)

# A sandbox cannot cache its guest's code, and each of pytest's workers would compile the tests for itself.
# An error in collecting is left for the tests to report.
bytecode: $(VENV)/installed
	$(BIN)/python -m compileall -q src
	-$(BIN)/pytest --collect-only >/dev/null

# Boots Debian 12 and then 13 under QEMU's software emulation. As in: make test-vm VM="-k debian13"
test-vm: $(VENV)/installed
	$(BIN)/pytest --verbose tests/vm $(VM)

# As in: make test-programs CYCLES=20 PROGRAMS="node redis". It takes about 45 minutes.
test-programs: export CYCLES ?= 100
test-programs: real-programs
	$(BIN)/pytest --numprocesses 4 --verbose --durations 8 $(CYCLES_FILE)

# As in: make soak SOAK="--minutes 10 --seed 7 --postgres"
soak: test-packages test-servers
	$(BIN)/python -m tests.soak $(SOAK)

seeds: $(VENV)/installed
	$(BIN)/python -m tests.sim.chaos 0 10000

# Without root or a network there is no gVisor or Podman. Berth runs without them, and says what is lost.
setup: $(VENV)/installed
	@$(BIN)/berth setup || echo "Going on with what is installed."

test-packages: setup
	$(BIN)/python -m tests.packages
	$(BIN)/python -m tests.e2e.stored.releases

real-programs: test-packages
	$(BIN)/python -m tests.programs.install

test-servers: $(VENV)/installed
	$(BIN)/python -m tests.servers

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/installed
	$(BIN)/python -m docs.generate

bench: test-packages test-servers
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Berth needs Python 3.11 or newer. Run make PYTHON=python3.11.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --link-mode copy --python $(BIN)/python \
		--constraint requirements.lock --editable '.[dev]'
	touch $@

lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--output-file tests/programs/requirements.lock tests/programs/requirements.in
