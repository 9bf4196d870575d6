# Pass options as: make demo ARGS="--backend auto"
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
PYTEST = $(BIN)/python -m pytest --ignore=tests/gpu -n $(JOBS) --dist loadfile
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python python3.13 python3.12 python3.11; do \
	$$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)

# The GPU targets install nothing, so that they also run on a machine with no network.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test test-slow lint test-gpu bench-gpu

demo: $(VENV)/.export
	$(BIN)/rvit-deploy demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test-gpu:
	$(GPU_PYTHON) -m unittest discover -v -s tests/gpu -t . $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu_speed $(ARGS)
	$(if $(VIDEOS),$(GPU_PYTHON) -m benchmarks.gpu_files $(VIDEOS) $(FILE_ARGS),@echo 'To time file to features too, add VIDEOS="a.mp4 b.mp4".')

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed. Name it: make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.export: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[export]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[export,index,parquet,ray,serve,dev]"
	touch $@ $(VENV)/.export
