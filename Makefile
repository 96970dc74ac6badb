# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint

demo: .venv/installed
	$(BIN)/ring demo

test: .venv/installed-for-tests
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-for-slow-tests
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ring-jax needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.py | $(BIN)/pip
	@echo "Installing ring-jax and its dependencies into .venv (about 1 GB; a few minutes)."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-for-tests: setup.py | $(BIN)/pip
	@echo "Installing ring-jax, PyTorch and the TPU compiler into .venv (several GB; a few minutes)."
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@ .venv/installed

.venv/installed-for-slow-tests: .venv/installed-for-tests
	@echo "Installing SeqIO, TensorFlow, XManager and Jupyter's kernel into .venv."
	$(BIN)/pip install --quiet --editable '.[test-slow]'
	@touch $@
