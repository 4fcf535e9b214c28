PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint parity bench

demo: $(VENV)/.has-test
	$(VENV)/bin/python -m examples.demo $(ARGS)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# An environment apart, so that the other tests show that nothing needs torch.
parity:
	$(MAKE) VENV=$(VENV)-parity $(VENV)-parity/.has-parity test ARGS="-m parity $(ARGS)"

bench: $(VENV)/.has-test
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
