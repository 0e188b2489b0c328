PYTHON ?= python3
BIN := .venv/bin
HERMES := $(foreach release,0.13.0 0.16.0 0.19.0,.cache/hermes/$(release)/hermes_state.py)

.PHONY: demo test lint format docs bench torture clean

demo: .venv/installed
	$(BIN)/maintd demo

test: .venv/installed-dev $(HERMES)
	$(BIN)/pytest -n auto $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict maintd
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/installed-dev
	$(BIN)/python -m tests.support.references

bench: .venv/installed-dev $(HERMES)
	$(BIN)/python -m benchmarks $(ARGS)

torture: .venv/installed-dev $(HERMES)
	$(BIN)/python -m tests.torture $(ARGS)

clean:
	rm -rf .venv .cache dist

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

# Tests drive the real Hermes library in child processes. Its dependencies are not needed for that.
.cache/hermes/%/hermes_state.py: | .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile --ignore-requires-python \
		--upgrade --target $(@D) hermes-agent==$*
