PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := constraints.txt
EXTRAS := text,onnx,skos,serve,docs,dev
# Where torch comes from, for another build than pip's usual one. The README has the address of the CPU build.
TORCH_INDEX ?=
DEVICE ?= cuda

# The second argument holds the versions. torch's own indexes lack those of what it needs, hence --no-deps.
define new_environment
	$(PYTHON) -m venv $(1)
	$(if $(TORCH_INDEX),$(1)/bin/pip install -c $(2) --no-deps --index-url $(TORCH_INDEX) torch torchvision)
endef

.PHONY: demo test slow docs notebooks gpu lowest unlocked lock

demo: $(VENV)/package
	$(BIN)/hirom demo

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --device pretend tests/model/test_devices.py tests/decoding/test_on_device.py tests/heads/test_criterion.py

slow: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

docs: $(VENV)/installed
	$(BIN)/zensical build --clean --strict

notebooks: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python notebooks/refresh.py

# It installs nothing, since a machine with a GPU often has its own libraries and no network.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu --device $(DEVICE)

lowest:
	rm -rf .venv-lowest && mkdir .venv-lowest
	grep -oE '"[^">]+>=[0-9.]+' pyproject.toml | grep -v setuptools | sed -E 's/"//; s/\[.*\]//; s/>=/==/' > .venv-lowest/pins.txt
	$(call new_environment,.venv-lowest,.venv-lowest/pins.txt)
	.venv-lowest/bin/pip install -c .venv-lowest/pins.txt -e ".[text,onnx,skos,serve,dev]"
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q -n 2 --dist worksteal

unlocked:
	$(PYTHON) -m tests.check_install

# One version of each package for all Pythons and systems. CUDA's libraries are left to the build of torch.
lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/pip install --quiet --upgrade uv
	.venv-lock/bin/uv pip compile pyproject.toml --extra $(EXTRAS) --universal --python-version 3.11 \
		--fork-strategy fewest --no-annotate --custom-compile-command "make lock" > .venv-lock/all.txt
	grep -vE '^(nvidia-|cuda-|triton=)' .venv-lock/all.txt > $(LOCK)

# Building in place uses the locked setuptools, where pip would fetch the newest.
$(VENV)/package: pyproject.toml $(LOCK)
	$(call new_environment,$(VENV),$(LOCK))
	$(BIN)/pip install -c $(LOCK) setuptools
	$(BIN)/pip install -c $(LOCK) --no-build-isolation -e .
	touch $@

$(VENV)/installed: $(VENV)/package
	$(BIN)/pip install -c $(LOCK) --no-build-isolation -e ".[$(EXTRAS)]"
	touch $@
