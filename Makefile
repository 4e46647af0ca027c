PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test slow docs notebooks gpu lowest

demo: .venv/installed
	$(BIN)/hirom demo

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --device pretend tests/model/test_devices.py

slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

docs: .venv/installed
	$(BIN)/mkdocs build --strict

notebooks: .venv/installed
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/python notebooks/refresh.py

gpu: .venv/installed
	$(BIN)/pytest -q --device cuda tests
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.decoding

lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[^">]+>=[0-9.]+' pyproject.toml | grep -v setuptools | sed -E 's/"//; s/\[.*\]//; s/>=/==/' > .venv-lowest/pins.txt
	.venv-lowest/bin/pip install -c .venv-lowest/pins.txt -e ".[text,onnx,skos,serve,dev]"
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q -n 2

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[text,onnx,skos,serve,docs,dev]"
	touch $@
