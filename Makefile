PYTHON ?= python3
BIN := .venv/bin

.PHONY: run notebooks test lint

run: .venv/installed
	$(BIN)/python run.py +experiment=resurface_more $(ARGS)

notebooks: .venv/installed
	$(BIN)/jupyter lab notebooks

test: lint
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --progress-bar off --constraint constraints.txt --editable '.[dev]'
	touch $@
