PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench parts
.DEFAULT_GOAL := demo

include $(wildcard tests/parts/*.mk)

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

parts: $(PARTS)

# 3.4.5 is a fifth of the newest wheel's size.
demo: $(VENV)/.installed .parts/nvshmem-3.4.5
	PYTHONPATH=.parts/nvshmem-3.4.5 $(BIN)/provision --topology dgx-1v --gpus 4 --nvshmem -n 4 -- \
		$(BIN)/python examples/hello_pe.py

test: $(VENV)/.installed parts
	$(BIN)/pytest -n 3 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks
