BIN := .venv/bin
PYTHON ?= python3

.PHONY: demo test test-slow lint

demo: .venv/.base
	$(BIN)/outlast demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

include $(wildcard mk/*.mk)

ifeq ($(shell command -v uv),)
VENV := $(PYTHON) -m venv .venv
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
else
VENV := uv venv --quiet --seed --python '>=3.11' .venv
INSTALL := uv pip install --quiet --python $(BIN)/python
endif

$(BIN)/python:
	$(VENV)

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@
