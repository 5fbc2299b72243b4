PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Those that `make dist` builds a wheel for.
PYTHONS ?= python3.11 python3.12 python3.13 python3.14 python3.15

# The CuPy extra that suits the driver, or none without one. `make test CUDA=cu12` forces it.
DRIVER_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
CUDA ?= $(if $(DRIVER_MAJOR),$(if $(filter 11 12,$(DRIVER_MAJOR)),cu12,cu13))

# `make test-cupy` installs CuPy without a GPU, and aiogpu then uses the CPU only if told to.
ifeq ($(CUDA),)
ifneq ($(wildcard $(VENV)/.installed-*-cu*),)
export AIOGPU_DEVICE ?= cpu
endif
endif

comma := ,
NATIVE := $(shell find aiogpu/_pump -name '*.[ch]pp')
FORMATTED := $(shell find aiogpu tests/pump/native -name '*.[ch]pp' -o -name '*.h' -o -name '*.cuh')
# Beside a GPU, everything but the demo calls CuPy's libraries.
extras = $(1)$(if $(CUDA),$(comma)$(CUDA)$(if $(and $(DRIVER_MAJOR),$(1:watch=)),$(comma)libs))
installed = $(VENV)/.installed-$(1)-$(or $(CUDA),cpu)

.PHONY: demo test test-quick test-gpu test-cupy test-models test-install test-floors
.PHONY: check dist bench sweep clean
.PHONY: serve serve-embeddings serve-chat

demo: $(call installed,watch)
	$(BIN)/python examples/saxpy.py

test: $(call installed,dev)
	$(BIN)/pytest $(ARGS)

test-quick: $(call installed,dev)
	$(BIN)/pytest --quick $(ARGS)

test-gpu: $(call installed,dev)
	$(BIN)/pytest --require-gpu -m gpu $(ARGS)

# NVRTC needs no GPU, so these tests compile for one anywhere.
test-cupy:
	$(MAKE) test CUDA=$(or $(CUDA),cu13) ARGS='-m "cupy and not torch" $(ARGS)'

test-models: $(call installed,dev-models)
	$(BIN)/pytest -m torch $(ARGS)

test-install: $(call installed,dev)
	PYTHON=$(abspath $(BIN))/python bash tests/install.sh

# PyPI's PyTorch needs CUDA 13, so `make test-floors CUDA=cu12` does without it.
test-floors: CUDA := $(or $(CUDA),cu13)
test-floors:
	$(PYTHON) -m venv --clear build/floors
	build/floors/bin/python scripts/floors.py $(CUDA) >build/floors/floors.txt
	build/floors/bin/pip install --quiet "pip>=25.3"
	build/floors/bin/pip install --quiet --constraint build/floors/floors.txt \
		--build-constraint build/floors/floors.txt \
		--editable ".[$(call extras,$(if $(filter cu12,$(CUDA)),dev,dev-models))]"
	build/floors/bin/pytest $(ARGS)

dist:
	$(PYTHON) -m venv build/tools
	build/tools/bin/pip install --quiet "pip>=25.3"
	build/tools/bin/pip install --quiet --group dist
	PATH="$(abspath build/tools/bin):$$PATH" bash scripts/dist.sh $(PYTHONS)

check: $(call installed,dev)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

bench: $(call installed,bench)
	$(BIN)/python -m benchmarks

sweep: $(call installed,sweep)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

serve: $(call installed,examples)
	$(BIN)/python -m examples.service

serve-embeddings serve-chat: serve-%: $(call installed,models)
	$(BIN)/python -m examples.models.$* $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(call installed,%): pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	@case $(CUDA)-$* in cu12-*models | cu12-bench | cu12-sweep) $(BIN)/pip show --quiet torch || { \
		echo "PyPI's PyTorch needs CUDA 13. First install a build for CUDA 12 into $(VENV):" \
			"see Install in docs/getting-started.md."; exit 1; } esac
	$(BIN)/python -m pip install --quiet --editable ".[$(call extras,$*)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
