PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
EXTRAS := backgrounds,cluster,onnx,smp,dev

.PHONY: install demo quick-test test loss-curves checksums lint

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

loss-curves: install
	$(BIN)/python -m tests.loss_curves.record

# Two checks come first. They refuse a change to training, or to scores, that raises no version.
checksums: loss-curves
	$(BIN)/pytest --quiet tests/released/test_released_home.py -k keeps_its_scores
	$(BIN)/python -m surg.engine.edits.checksums

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
