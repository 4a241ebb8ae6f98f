PYTHON ?= python3
# The release that the tests run on. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/python -m examples.demo

# Two processes share the cores, so their OpenMP threads must sleep and not spin.
test: lint .venv/onnxruntime
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q --numprocesses 2 --dist worksteal

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ONNX Runtime's C header is in no wheel. Without micromamba, the two tests that need it are skipped.
.venv/onnxruntime: | .venv/.installed
	-micromamba create --quiet --yes --no-deps --prefix $(CURDIR)/$@ --channel conda-forge onnxruntime-cpp

.venv/.installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
