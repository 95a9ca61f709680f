PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
EXTRAS := backgrounds,cluster,onnx,smp,dev
OLDEST_RAY := $(shell sed -n 's/.*"ray.*>=\([0-9.]*\),.*/\1/p' pyproject.toml)

.PHONY: install demo quick-test test ray-test loss-curves checksums lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/surg demo

quick-test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The cluster tests, on the oldest Ray that surg supports and on the newest.
ray-test: .venv-old-ray/installed
	.venv-old-ray/bin/python -m pytest tests/execution tests/doctor/test_smoke.py
	$(BIN)/python -m pytest tests/execution tests/doctor/test_smoke.py

# It has its own Ray and commands, and borrows every other package from .venv.
.venv-old-ray/installed: $(INSTALLED)
	$(PYTHON) -m venv --clear .venv-old-ray
	.venv-old-ray/bin/pip install --quiet --no-deps "ray==$(OLDEST_RAY).*" --editable .
	realpath .venv/lib/python*/site-packages > "$$(echo .venv-old-ray/lib/python*/site-packages)/rest.pth"
	touch $@

loss-curves: install
	$(BIN)/python -m tests.loss_curves.record

# Two checks come first. They refuse a change to training, or to scores, that raises no version.
checksums: loss-curves
	$(BIN)/pytest --quiet tests/released/test_released_home.py -k keeps_its_scores
	$(BIN)/python -m surg.engine.edits.checksums

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701,SLF001 surg/execution cluster sweeps
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
