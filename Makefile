# Each target does its own set-up, in .venv.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
BIN := .venv/bin
# In the groups and the order that tests/conftest.py gives.
ON_TWO_CORES := -n 2 --dist loadgroup --no-loadscope-reorder

# libtpu exists only for x86-64 Linux, and not every package index offers it.
compiler = "jax[tpu]==$$($(1)/python -c 'import jax; print(jax.__version__)')"
NO_COMPILER := echo "WARNING: libtpu could not be installed, so the tests that compile for a TPU will be SKIPPED."

# The test installs skip pip's compiling, so each process that a test starts would compile JAX again without this.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-newest lint bench

demo: .venv/installed
	$(BIN)/ring demo

test: .venv/installed-for-tests
	$(BIN)/pytest $(ON_TWO_CORES) -m "not slow"

test-slow: .venv/installed-for-slow-tests
	$(BIN)/pytest $(ON_TWO_CORES) -m slow

# The kernel, sharding and end-to-end tests on the newest JAX that setup.py allows, which needs a newer Python.
test-newest: .venv-newest/installed
	.venv-newest/bin/pytest $(ON_TWO_CORES) tests/training/test_step.py tests/commands/test_trained_run.py \
		tests/pallas_kernels tests/parallel \
		-k "matches_the_reference or tpu_compile or tile_reads or (lowering and (sft or gradient or reciting)) or (eight_devices and sft and interpret) or recalls"

# CORPUS=PATH times memorising on that corpus, and not on the demo's. DOCUMENTS=N keeps to its first N.
bench: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.speed $(if $(CORPUS),--corpus "$(CORPUS)") $(if $(DOCUMENTS),--documents $(DOCUMENTS))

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
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	$(BIN)/pip install --quiet $(call compiler,$(BIN)) || $(NO_COMPILER)
	@touch $@ .venv/installed

.venv/installed-for-slow-tests: .venv/installed-for-tests
	@echo "Installing SeqIO, TensorFlow, XManager and Jupyter's kernel into .venv."
	$(BIN)/pip install --quiet --no-compile --editable '.[test-slow]'
	@touch $@

.venv-newest/installed: setup.py
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --no-compile --upgrade --editable . jax hypothesis pytest pytest-xdist
	.venv-newest/bin/pip install --quiet $(call compiler,.venv-newest/bin) || $(NO_COMPILER)
	@touch $@
