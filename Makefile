# Each target makes the environment that it needs, and keeps it until setup.cfg changes.
PYTHON ?= python3
# Modules are compiled as they are first imported. The tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
NATIVE := $(wildcard akg_compare/runtime/native/*) setup.cfg setup.py

.PHONY: demo test test-all test-oldest test-newest lint docs bench clean

demo: .venv/ready
	.venv/bin/python examples/demo.py

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

test-all: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --no-compile --editable ".[test,exporters]"
	AKG_COMPARE_TEST_ALL=1 $(MAKE) test

# Each starts from an empty environment, since the newest releases change by themselves.
test-oldest test-newest: test-%:
	$(PYTHON) -m venv --clear .venv-$*
	$(PYTHON) tools/requirements.py $* >.venv-$*/requirements.txt
	.venv-$*/bin/python -m pip install --quiet --no-compile --upgrade -r .venv-$*/requirements.txt
	.venv-$*/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	.venv-$*/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

docs: .venv-test/ready
	rm -rf docs/reference/names
	.venv-test/bin/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-test/ready: EXTRAS := [cuda,dask,formats,tables,toolchain,lint,docs,test]
.venv-bench/ready: EXTRAS := [bench,cuda,formats,tables]
.venv/ready .venv-test/ready .venv-bench/ready: $(NATIVE)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".$(EXTRAS)"
	touch $@

clean:
	rm -rf .venv .venv-* build dist *.egg-info akg_compare/runtime/*.so
