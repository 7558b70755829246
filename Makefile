PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-vm soak lint seeds

demo: .venv/installed
	$(BIN)/dispatch demo --results build/demo

test: lint
	$(BIN)/pytest -n 3 --dist loadgroup $(PYTEST_ARGS)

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
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/installed

SEEDS ?= 10000

seeds: .venv/installed-for-tests
	$(BIN)/python -m tests.faults --seeds $(SEEDS) $(SEEDS_ARGS)
