PYTHON ?= python3
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
# Most installed modules are never imported, so each gets its bytecode on first use instead.
INSTALL := $(BIN)/pip install -q --no-compile -c constraints-dev.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test pytest lint docs bench

run: .venv/.run
	$(BIN)/sb3-lmc demo

# mypy and MkDocs run beside the tests, whose workers at first take turns to compile the kernels.
test: .venv/.dev
	$(MAKE) -j2 $(addprefix --,$(filter output-sync,$(.FEATURES))) pytest lint docs

pytest: .venv/.dev
	$(ONE_THREAD) $(BIN)/pytest -q -n 2 --dist worksteal

docs: .venv/.dev
	$(ONE_THREAD) $(BIN)/mkdocs build --strict

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(ONE_THREAD) $(BIN)/python benchmarks/dqn_speed.py
	$(ONE_THREAD) $(BIN)/python benchmarks/atari.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml setup.py constraints-dev.txt | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/.dev: pyproject.toml setup.py constraints-dev.txt | $(BIN)/pip
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/.run
