PYTHON ?= python3
GPUS ?= 2
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed

# DeepSpeed comes as source, and compiles nothing unless it is asked to.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# On a machine with a single GPU: make demo GPUS=1
demo: setup
	$(BIN)/deepspeed --num_gpus $(GPUS) launch/train.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile
