PYTHON ?= python3
BIN := .venv/bin
TYPESCRIPT := typescript@5.9.3
# That page imports transformers, which needs a newer hub client than this package does.
OLDEST_TESTS := --deselect 'tests/test_docs.py::test_the_code_runs[slimming.md]' \
  tests/test_docs.py tests/views tests/base/test_progress.py tests/checkpoints/test_hub.py tests/widgets/test_core_panels.py
# The newer packages beneath may have pytest plugins that the older ones lack.
OLDEST_PYTEST := OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist --numprocesses 2 $(OLDEST_TESTS)
# pip compiles nothing below, so without a cache every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-oldest test-oldest-torch check-js notebooks

lab: .venv/.has-lab
	$(BIN)/workbench lab lab

test: .venv/.has-test check-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -rs --durations 15 --nbval --nbval-sanitize-with tests/nbval.cfg notebooks tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -p tests.stand_in.plugin -m accelerator
	$(MAKE) test-oldest

# The manual's code and the tests nearest to each dependency, with all but PyTorch at their declared lower bounds.
test-oldest: .venv/.has-test .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(OLDEST_PYTEST)

# The same with the oldest PyTorch too, which is a download of several GB.
test-oldest-torch: .venv/.has-test .venv/oldest .venv/oldest-torch
	PYTHONPATH=$(CURDIR)/.venv/oldest:$(CURDIR)/.venv/oldest-torch $(OLDEST_PYTEST) tests/base tests/model

# Checks the JavaScript against its JSDoc. Only this needs Node: the package ships the files as they are.
check-js:
	npx --yes --package $(TYPESCRIPT) tsc

# Runs the tutorials again and stores their outputs. NOTEBOOKS=notebooks/x.ipynb picks one.
notebooks: .venv/.has-test
	$(BIN)/python scripts/run_notebooks.py $(NOTEBOOKS)

.venv/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

.venv/oldest: pyproject.toml
	rm -rf $@
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@ $$($(BIN)/python scripts/lower_bounds.py | grep -v ^torch)

.venv/oldest-torch: pyproject.toml
	rm -rf $@
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@ $$($(BIN)/python scripts/lower_bounds.py | grep ^torch) torchvision
