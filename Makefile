PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests and benchmarks start hundreds of processes, which would each compile calispan again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-lowest lint bench bench-quality

demo: $(VENV)/.plain
	$(BIN)/calispan demo

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal --quick

test-all: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal

# Every direct dependency at the lowest version that pyproject.toml allows.
test-lowest: $(VENV)/.dev
	$(BIN)/pip install --quiet uv
	$(BIN)/python scripts/lowest_versions.py > $(VENV)/lowest.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --quiet --python $(VENV)/lowest --constraint $(VENV)/lowest.txt --editable '.[dev]'
	$(VENV)/lowest/bin/pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

bench: $(VENV)/.bench-quality
	$(BIN)/python -m benchmarks.limit --rounds 3
	$(BIN)/python -m benchmarks.breakdown
	$(BIN)/python -m benchmarks.quality --seeds 0 --tools calispan nncf
	$(BIN)/python -m benchmarks.speed --rounds 1
	for part in large_stores overheads cluster scale; do $(BIN)/python -m benchmarks.$$part || exit; done

bench-quality: $(VENV)/.bench-quality
	$(BIN)/python -m benchmarks.quality $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.bench-quality: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench-quality]'
	touch $@
