PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-system test-all test-gpu lint docs

demo: .venv/.installed
	$(BIN)/videoinfer run examples/videos --out results/demo --track --video --overwrite
	$(BIN)/videoinfer report results/demo
	@ls -1 results/demo/*.annotated.mp4

test: .venv/.dev-installed
	$(PYTEST) tests/unit tests/contract

test-system: .venv/.dev-installed
	$(PYTEST) tests/system

test-all: test test-system

test-gpu: .venv/.dev-installed
	VIDEOINFER_REQUIRE_GPU=1 $(BIN)/pytest -m gpu

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
ifeq ($(shell uname -sm),Linux x86_64)
# A second build of ONNX Runtime, which some tests put in place of the first.
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/openvino onnxruntime-openvino
endif
	touch $@
