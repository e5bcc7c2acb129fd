# Each target first makes .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BUILT_FROM := pyproject.toml setup.py constraints.txt $(wildcard maskwork/ops/cpu/src/*)
DEMO := runs/quickstart

.PHONY: demo test test-slow lint gpu-check

demo: .venv/installed
	$(BIN)/maskwork train quickstart out=$(DEMO)
	@test -d $(DEMO)-export || $(BIN)/maskwork export $(DEMO) --out $(DEMO)-export
	@echo
	@echo "Try next, after 'source $(BIN)/activate':"
	@echo "  maskwork data preview quickstart          # what the objective makes of the text"
	@echo "  maskwork generate $(DEMO) 'The for statement'"
	@echo "  maskwork train t5-tiny data.train=YOUR_TEXT out=runs/t5 --ranks 2"
	@echo "  python -c \"import transformers; print(transformers.AutoModelForCausalLM.from_pretrained('$(DEMO)-export'))\""

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow"

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: .venv/installed
	$(PIP) --editable '.[triton]'
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip

.venv/installed: $(BUILT_FROM) | $(BIN)/pip
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: $(BUILT_FROM) | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/installed
