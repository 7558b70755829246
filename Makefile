PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-engines test-vm soak lint seeds

demo: .venv/installed
	$(BIN)/dispatch demo --results build/demo

# The browser runs apart, since it drops its requests whenever a container adds a network interface.
test: lint build/snakemake/installed
	$(BIN)/pytest -n 3 --dist loadgroup --ignore tests/dashboard $(PYTEST_ARGS)
	$(BIN)/pytest -n 2 tests/dashboard $(PYTEST_ARGS)

test-engines: .venv/installed-for-tests build/snakemake/installed build/cromwell/bin/cromwell \
		build/compliance/installed build/tools/minio
	$(BIN)/pytest -v --no-skips --durations=0 tests/tes/slow/test_*.py $(PYTEST_ARGS)

# Apart from .venv, since its plugin needs an old py-tes. Each of its jobs installs the wheel.
build/snakemake/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'snakemake~=9.27' six \
		snakemake-executor-plugin-tes snakemake-storage-plugin-s3
	$(@D)/bin/pip download --quiet --no-deps --dest $(@D)/wheels snakemake-storage-plugin-s3
	touch $@

build/cromwell/bin/cromwell:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/cromwell --channel conda-forge cromwell

COMPLIANCE_SUITE ?= https://github.com/elixir-cloud-aai/openapi-test-runner

build/compliance/installed:
	rm -rf $(@D)
	git clone --quiet $(COMPLIANCE_SUITE) $(@D)
	git -C $(@D) checkout --quiet 552ff3c
	$(PYTHON) -m venv $(@D)/.venv
	$(@D)/.venv/bin/pip install --quiet 'pydantic<2' click colorlog dotmap ga4gh-testbed-lib \
		jinja2 jsonschema polling2 PyYAML requests
	touch $@

test-vm: build/vm/disk
	$(BIN)/pytest -x -v --durations=0 tests/vm/test_real_vm.py $(PYTEST_ARGS)

build/vm/disk: tests/vm/build_image.sh .venv/installed-for-tests
	tests/vm/build_image.sh build/vm

build/tools/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge minio-server

build/tools/node_modules:
	npm install --silent --prefix build/tools azurite@3.35.0

soak: .venv/installed-for-tests
	$(BIN)/python benchmarks/soak.py

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ .venv/installed

SEEDS ?= 10000

seeds: .venv/installed-for-tests
	$(BIN)/python -m tests.faults --seeds $(SEEDS) $(SEEDS_ARGS)
