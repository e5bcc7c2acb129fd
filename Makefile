# Each target first makes .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BUILT_FROM := pyproject.toml setup.py constraints.txt $(wildcard maskwork/ops/cpu/src/*)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
DEMO := runs/demo

.PHONY: demo test test-slow test-exhaustive lint resolve gpu-check

demo: .venv/installed
	$(BIN)/maskwork train examples/demo.yaml out=$(DEMO)
	@test -d $(DEMO)-export || $(BIN)/maskwork export $(DEMO) --out $(DEMO)-export
	@echo
	@echo "Try next, after 'source $(BIN)/activate':"
	@echo "  maskwork data preview examples/demo.yaml --phase 2   # what the objective makes of the text"
	@echo "  python examples/fill_blanks.py $(DEMO)-export 'An ___ is raised.'"
	@echo "  maskwork train t5-tiny data.train=YOUR_TEXT out=runs/t5"
	@echo
	@echo "The exported model fills in blanks, in stock transformers. Its three best guesses are on the right:"
	@$(BIN)/python examples/fill_blanks.py $(DEMO)-export

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev .tools/transformers-4
	$(PYTEST) -m "slow and not exhaustive"

test-exhaustive: .venv/installed-dev
	$(PYTEST) -m exhaustive

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror maskwork/ops/cpu/src/*
	$(BIN)/mypy
	$(BIN)/lint-imports

# A CPU build of torch requires less than the ordinary one, so installing it can hide a conflict between the pins.
# This resolves every extra from the wheels' metadata alone. NCCL in the result shows that it took the ordinary torch.
resolve: .venv/installed-dev
	for version in 3.11 3.12; do \
	    $(BIN)/uv pip compile pyproject.toml --all-extras --constraint constraints.txt --python $(BIN)/python \
	        --python-version $$version --python-platform x86_64-manylinux_2_28 --no-python-downloads --color never \
	        | grep '^nvidia-nccl' || exit 1; \
	done

# GPU hosts often have the packages but no network, so this installs only if $(PYTHON) lacks one, and says which.
HAS_PACKAGES := import importlib.metadata as m, benchmarks.gpu_check.__main__; \
    m.version("deepspeed"), m.version("megatron-core"), m.version("transformers"), m.version("triton")
gpu-check:
	@if lack=$$($(PYTHON) -c '$(HAS_PACKAGES)' 2>&1); then $(PYTHON) -m benchmarks.gpu_check $(ARGS); \
	else echo "Using .venv, as $(PYTHON) will not do: $$(echo "$$lack" | tail -n 1)"; \
	    $(MAKE) .venv/installed && $(BIN)/python -m benchmarks.gpu_check $(ARGS); fi

# Exports are also opened in the last transformers 4, which takes torch and the rest from .venv.
.tools/transformers-4: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip

.venv/installed: $(BUILT_FROM) | $(BIN)/pip
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: $(BUILT_FROM) | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/installed
