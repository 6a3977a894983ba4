# Each command sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as jax==0.8.1.
PIN ?=
# A built wheel to use instead of an editable install of this checkout.
WHEEL ?=
# Arguments for the program that a command runs.
ARGS ?=
# How many random programs `make fuzz` tries.
PROGRAMS ?= 2000
# The releases whose compiler `make test-vendor` tries.
CANN ?= 8.5 9.0 9.1

BIN := $(VENV)/bin
NATIVE := $(shell find lowering -type f -not -path 'lowering/tests/*')
INSTALL := $(BIN)/pip install --quiet $(PIN)
# Many tests start a process, which would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# -P keeps this folder off the path, so that a WHEEL is tested and not the sources here.
RUN := $(BIN)/python -P
PYTEST := $(RUN) -m pytest --numprocesses auto --dist loadfile
# Status 5 means that no test ran, which is fine only if ARGS picks some of the other suite.
ALLOW_NONE_PICKED = $(if $(ARGS),|| test $$? = 5)
# JAX chooses its platform once, so the npu platform's tests need processes of their own.
define both_suites
$(PYTEST) -m '$(1)' $(ARGS) $(ALLOW_NONE_PICKED)
$(PYTEST) -m '$(1)' --override-ini testpaths=tests/npu $(ARGS) $(ALLOW_NONE_PICKED)
endef

.PHONY: demo test test-long test-torch test-jax test-vendor fuzz lint bench bench-steps accuracy notebooks run-notebooks docs tables
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.installed
	$(RUN) -m jax_aclnn demo

test: $(VENV)/.with-test
	$(call both_suites,not long)

test-long: $(VENV)/.with-test
	$(call both_suites,long)

test-torch: $(VENV)/.with-test,torch,bench
	$(RUN) -m pytest --numprocesses auto tests/operators/test_torch*.py tests/project/test_benchmark.py $(ARGS)

# ARGS starts with a checkout of jax-ml/jax at the installed version's tag.
test-jax: $(VENV)/.with-test,jax-tests
	$(RUN) tools/jax_tests.py $(ARGS)

# The three releases are three versions of one package, so each gets a folder, and is no extra.
test-vendor: $(VENV)/.with-test
	$(RUN) tests/npu/vendor/toolkit.py build/vendor $(CANN)
	VENDOR_FOLDER=build/vendor VENDOR_RELEASES='$(CANN)' \
	  $(RUN) -m pytest --numprocesses auto tests/npu/vendor $(ARGS)

fuzz: $(VENV)/.with-test
	FUZZ_PROGRAMS=$(PROGRAMS) $(RUN) -m pytest --numprocesses auto --quiet tests/npu/test_fuzz.py $(ARGS)

lint: $(VENV)/.with-lint,bench
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-steps: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks.steps $(ARGS)

accuracy: $(VENV)/.with-bench
	$(RUN) tools/accuracy.py $(ARGS)

notebooks: $(VENV)/.with-notebooks,lab
	$(BIN)/jupyter lab notebooks

run-notebooks: $(VENV)/.with-notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --timeout 120 $(ARGS) notebooks/*.ipynb

docs: $(VENV)/.with-docs
	$(BIN)/zensical build --clean --strict

tables: $(VENV)/.installed
	$(RUN) tools/doc_tables.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(NATIVE) $(WHEEL) | $(BIN)/pip
	$(INSTALL) $(if $(WHEEL),'$(WHEEL)',--editable .)
	touch $@

# The package is installed by now, so pip adds the extras without building it again.
$(VENV)/.with-%: pyproject.toml | $(VENV)/.installed
	$(INSTALL) 'jax-aclnn[$*]'
	touch $@
