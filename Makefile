PYTHON ?= python3
BIN := .venv/bin
# The release of torch that the figures in docs/ were measured with.
TORCH ?= torch==2.13.0

.PHONY: demo test quick lint docs wheel runtimes pages lowest newest ray gpu install

demo: install
	$(BIN)/diki demo

test: install
	$(BIN)/pytest

quick: install
	$(BIN)/pytest -m "not slow and not real"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference/generate.py > docs/reference/command-line.md

wheel: install
	rm -rf dist
	$(BIN)/python -m build --outdir dist
	$(BIN)/python tests/check_install.py "$(TORCH)" dist/*.whl

runtimes: install
	$(BIN)/python tests/check_runtimes.py

# `test` runs these in Chromium alone. They need the programs firefox-esr, nginx and openssl.
pages: install
	$(BIN)/pytest tests/serve/teach/test_*_page.py --firefox
	$(BIN)/pytest tests/serve/teach/test_*_page.py --proxy

# These three each make an environment of their own.
lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/lowest.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[dev]"
	.venv-lowest/bin/pytest

newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet --editable ".[dev]"
	.venv-newest/bin/pytest

ray:
	$(PYTHON) -m venv .venv-ray
	.venv-ray/bin/pip install --quiet "$(TORCH)" "ray[data]" pandas psutil pytest --editable .
	.venv-ray/bin/python tests/check_ray.py

# It installs nothing: without `make install`, it takes $(PYTHON) and the packages that it has.
GPU_PYTHON = PYTHONPATH=src HF_HUB_OFFLINE=1 $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

gpu:
	$(GPU_PYTHON) -m pytest -m device
	work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && \
	$(GPU_PYTHON) benchmarks/speed.py none "$$work" one_pass training_step adapter_step \
		--rounds 2 --no-record

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
