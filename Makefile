# Each target makes .venv and installs what it needs there. ARGS goes to its command:
#     make run ARGS="--port 8080"
# On Linux, PyPI's torch brings gigabytes of CUDA libraries. For the small CPU build, add to the first command:
#     PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# One worker a core, with one thread each. A file's tests stay together, so that its servers start only once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: run test test-all lint bench install-checks install-clients
.PRECIOUS: .venv/.has-%

run: .venv/.has-project
	$(BIN)/lossd serve $(ARGS)

test: .venv/.has-test
	$(PYTEST) $(ARGS)

test-all: test .venv/.has-test-all .venv/.has-clients
	$(PYTEST) -m extended $(ARGS)

lint: .venv/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks.catalogue
	$(BIN)/python -m benchmarks.serving $(ARGS)

install-checks: .venv/.has-lint .venv/.has-test .venv/.has-test-all

install-clients: .venv/.has-clients

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lossd needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

# pip reads dependency groups from 25.1 on.
.venv/.has-project: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) "pip>=25.1"
	$(INSTALL) torch
	$(INSTALL) --editable ".[s3,dask]"
	@touch $@

# Other people's clients, in an environment of their own. Without npm, the TypeScript one is not tested.
.venv/.has-clients: | $(BIN)/pip
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install --quiet --no-compile kserve==0.21.0 openapi-python-client==0.29.1
	! hash npm || npm install --silent --prefix .venv/clients typescript@5.9.3 openapi-typescript@7.13.0 openapi-fetch@0.17.0
	@touch $@

.venv/.has-%: .venv/.has-project
	$(INSTALL) --group $*
	@touch $@
