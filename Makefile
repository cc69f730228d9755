PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-slow docs wheel bench gpu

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

test: lint docs wheel
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-slow: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m slow

docs: install
	$(BIN)/mkdocs build --quiet --strict

wheel: install
	tests/wheel.sh

.venv-peers/installed: benchmarks/peers.txt .venv/installed
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r benchmarks/peers.txt $$($(BIN)/pip freeze | grep -E '^(torch|timm)==')
	touch $@

bench: install .venv-peers/installed
	$(BIN)/python benchmarks/speed.py $(if $(TISSUE),--tissue $(TISSUE)) $(if $(BAGS),--bags $(BAGS))

gpu: install
	$(BIN)/pytest --quiet -m gpu
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/gpu_steps.py
