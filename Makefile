PYTHON ?= python3
BIN := .venv/bin
# Compiling every module of every dependency takes minutes. Those in use are cached on import.
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-heavy test-spark test-torch lint fuzz bench

demo: .venv/with-
	$(BIN)/spill demo

test: .venv/with-test-quick
	$(BIN)/spill compile
	$(PYTEST) --part quick $(OPTIONS)

test-heavy: .venv/with-test
	$(PYTEST) --part heavy $(OPTIONS)

test-spark: .venv/with-test .venv/with-test-spark
	$(BIN)/pytest -q --all -k spark $(OPTIONS)

test-torch: .venv/with-test .venv/with-test-torch
	$(BIN)/pytest -q -k torch $(OPTIONS)

lint: .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/with-test
	PYTHONPATH=tests $(BIN)/python -m fuzz rows --inputs 1000000
	PYTHONPATH=tests $(BIN)/python -m fuzz pages --inputs 100000
	PYTHONPATH=tests $(BIN)/python -m fuzz files --inputs 200000

bench: .venv/with-bench .venv/with-test-torch
	$(BIN)/python -m benchmarks $(OPTIONS)

.PRECIOUS: .venv/with-%
.venv/with-: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
