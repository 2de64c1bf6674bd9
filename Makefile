PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint illustrations

demo: .venv/demo.stamp
	$(BIN)/python -m captum_vtcav.demo

test: .venv/test.stamp
	$(BIN)/python -m pytest tests notebooks --nbval-lax --nbval-current-env

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

illustrations: .venv/test.stamp
	$(BIN)/python -m tests.illustrations

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
