PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint parity interfaces dry-runs bench accelerator

demo: $(VENV)/.has-test
	$(VENV)/bin/python -m examples.demo $(ARGS)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# An environment apart, so that the other tests show that nothing needs torch.
parity: $(VENV)-comet/.ready
	TUNIX_LIKE_COMET_PYTHON=$(abspath $(VENV)-comet)/bin/python $(MAKE) VENV=$(VENV)-parity $(VENV)-parity/.has-parity test ARGS="-m parity $(ARGS)"

# An environment apart, because the notebooks install the package. The report's test needs Chromium.
interfaces:
	$(MAKE) VENV=$(VENV)-interfaces $(VENV)-interfaces/.has-interfaces test ARGS="-m interfaces --dist loadgroup $(ARGS)"

dry-runs: $(VENV)/.has-dry-run
	$(MAKE) test ARGS="-m dry_run $(ARGS)"

# It installs nothing, so that it works without a network. PYTHON must have the package, with its test extra.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

bench: $(VENV)/.has-test
	$(VENV)/bin/python -m benchmarks $(ARGS)

# COMET needs NumPy 1, and so can't share the package's environment.
$(VENV)-comet/.ready:
	$(PYTHON) -m venv $(VENV)-comet
	$(VENV)-comet/bin/python -m pip install --quiet --no-compile torch==2.13.0 unbabel-comet==2.2.7 'setuptools<81'
	touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
