# The interpreter that .python-version names if it is installed, otherwise python3. The fallback runs outside this
# directory, because pyenv refuses every command where .python-version names a version that it lacks.
PRINT_EXECUTABLE := -c "import sys; print(sys.executable)"
PYTHON ?= $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null || (cd / && python3 $(PRINT_EXECUTABLE)))
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install sweep test quick check upgrade slurm benchmark gpu

install: $(VENV)/installed-dev

# The check also runs before each install, since an existing environment can have an older Python.
CHECK_VERSION := -c "import sys; sys.version_info >= (3, 14) or sys.exit('mlplab needs Python 3.14 or later. Delete $(VENV), and use make PYTHON=/path/to/python')"

$(BIN)/pip:
	@"$(PYTHON)" $(CHECK_VERSION)
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/installed-core: pyproject.toml constraints.txt | $(BIN)/pip
	@$(BIN)/python $(CHECK_VERSION)
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@$(BIN)/python $(CHECK_VERSION)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/installed-core

sweep: $(VENV)/installed-core
	$(BIN)/mlplab train -m "model.hidden=[32],[256,128]" optimizer.lr=3e-4,3e-3 seed=0,1,2

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

# While editing: the tests of the template itself, without the slow ones.
quick: install
	$(BIN)/pytest tests/model tests/data tests/readers tests/config -m "not slow" --numprocesses auto --maxprocesses 4

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Recreate the environment with the latest release of every library, write the versions to constraints.txt, and test
# them. Another Python would omit pins. sed removes local version labels such as +cpu, which PyPI does not serve.
upgrade:
	python$$(cat .python-version) -m venv --clear $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip > $(VENV)/versions.txt
	sed 's/+.*//' $(VENV)/versions.txt > constraints.txt
	$(MAKE) --keep-going check test

# Start a temporary single-node Slurm on loopback, run sweeps on it, and stop it. See docs/sweeps.md.
slurm: install
	$(BIN)/pytest -m slurm tests/launch/test_slurm_cluster.py

benchmark: install
	$(BIN)/python benchmarks/speed.py

# On a machine without a GPU, `make gpu SMALL=--small JAX=jax` tries every part on the CPU.
JAX ?= jax[cuda12]

gpu: install $(VENV)/jax/installed
	$(BIN)/pytest -m cuda --numprocesses auto --maxprocesses 4
	$(BIN)/python benchmarks/gpu.py --jax $(VENV)/jax/bin/python $(SMALL)

# The peer has an environment of its own, as its CUDA libraries may not be torch's.
$(VENV)/jax/installed:
	"$(PYTHON)" -m venv $(VENV)/jax
	$(VENV)/jax/bin/pip install --quiet "$(JAX)"
	touch $@
