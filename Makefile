PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test gpu

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/lightning run demo

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --quiet --numprocesses 2

gpu: install
	$(BIN)/pytest --quiet -m gpu
	$(BIN)/python benchmarks/end_to_end.py --device cuda
