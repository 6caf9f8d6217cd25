# Every target installs what it needs into .venv, at the versions in requirements.lock.
# ARGS goes to the command: make test ARGS=tests/auditing, make bench ARGS="--scale 0.1 transfer"

PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --python .venv --constraints requirements.lock --editable
LOADERS := .venv-loaders
LOWEST := .venv/lowest

# Without cached bytecode, each start of Prefect or torch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin
ifneq ($(wildcard $(LOADERS)/.installed),)
export STAGEIN_LOADERS_PYTHON ?= $(CURDIR)/$(LOADERS)/bin/python
endif

.PHONY: demo fleet-demo install dev lint quick test bench soak fuzz loaders lock lowest

demo: install
	$(BIN)/stagein demo $(ARGS)

fleet-demo: install
	$(BIN)/python examples/fleet_demo.py $(ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict -p stagein
	$(BIN)/lint-imports

# Lint, and the tests that need no server and are not slow.
quick: lint
	$(BIN)/python -m pytest --numprocesses 2 -m "not server and not slow" $(ARGS)

# The tests wait for servers about half of the time, so two cores carry four at once. In the
# folders' order the longest files start early.
test: lint
	$(BIN)/python -m pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

bench: dev .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Only the model test: make soak ARGS="model --steps 5000 --seed 7"
soak: dev
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: dev .venv/.installed-fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

lock: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --universal --all-extras --python-version 3.11 \
		--custom-compile-command "make lock" --output-file requirements.lock $(ARGS)

# The tests, on the lowest version of each dependency that pyproject.toml allows. If they pass,
# tests/lowest-versions.txt records those versions.
lowest: | $(UV)
	$(UV) venv --quiet --clear --seed --python $(BIN)/python $(LOWEST)
	$(UV) pip compile pyproject.toml --quiet --python $(LOWEST) --extra dask --resolution lowest-direct \
		--no-header --no-annotate --output-file $(LOWEST)/versions.txt
	$(UV) pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/versions.txt --editable '.[dev,dask]'
	$(LOWEST)/bin/python -m pytest --ignore tests/test_dependencies.py $(ARGS)
	cp $(LOWEST)/versions.txt tests/lowest-versions.txt

install: .venv/.installed
dev: .venv/.installed-dev .venv/.installed-dask
loaders: $(LOADERS)/.installed

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.installed: pyproject.toml requirements.lock | $(UV)
	$(INSTALL) . --compile-bytecode
	@touch $@

.venv/.installed-%: .venv/.installed
	$(INSTALL) '.[$*]'
	@touch $@

# The real loaders judge what is staged. They need an older numpy, so they live apart.
# mosaicml-streaming goes in without its cloud clients, transformers and torchvision.
$(LOADERS)/.installed:
	$(PYTHON) -m venv $(LOADERS)
	$(LOADERS)/bin/pip install --quiet --no-compile torch==2.13.0 'numpy<2.2' pillow tqdm brotli \
		python-snappy zstd 'xxhash<4' catalogue requests psutil webdataset==1.0.2 wids==0.1.11
	$(LOADERS)/bin/pip install --quiet --no-compile --no-deps mosaicml-streaming==0.13.0
	@touch $@
