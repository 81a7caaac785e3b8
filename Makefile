PYTHON ?= python3
BIN := .venv/bin
TYPESCRIPT := typescript@5.9.3
# pip compiles nothing below, so without a cache every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test check-js notebooks

lab: .venv/.has-lab
	$(BIN)/workbench lab lab

test: .venv/.has-test check-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -rs --durations 15 --nbval --nbval-sanitize-with tests/nbval.cfg notebooks tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -p tests.stand_in.plugin -m accelerator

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
