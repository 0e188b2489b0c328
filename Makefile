PYTHON ?= python3
BIN := .venv/bin
HERMES := $(foreach release,0.13.0 0.16.0 0.19.0,.cache/hermes/$(release)/hermes_state.py)
APPLICATIONS := $(foreach name,sqlite-utils django anki sqlite-vec hermes,.cache/applications/$(name)/installed)
MORE_APPLICATIONS := $(foreach name,llm ipython beets opencode crush open-webui,.cache/applications/$(name)/installed)

# The tests start thousands of interpreters, and without cached bytecode each compiles maintd and Hermes again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test lint format docs bench torture schemas walks past applications clean

demo: .venv/installed
	$(BIN)/maintd demo

setup: .venv/installed-dev $(HERMES) $(APPLICATIONS)

test: setup
	bash .ci/install-programs --where-possible
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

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

bench: .venv/installed-dev $(HERMES) .cache/litestream/bin/litestream
	$(BIN)/python -m benchmarks $(ARGS)

torture: .venv/installed-dev $(HERMES)
	$(BIN)/python -m tests.torture $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.torture.upgrading)

schemas: .venv/installed-dev
	$(BIN)/python -m tests.schemas $(ARGS)

walks: .venv/installed-dev
	$(BIN)/python -m tests.walks $(ARGS)

past: .venv/installed-dev
	$(BIN)/python -m tests.past.generated $(ARGS)

applications: .venv/installed-dev $(MORE_APPLICATIONS)
	bash .ci/install-programs --applications
	$(BIN)/pytest tests/applications/more_applications.py tests/applications/adding_applications.py $(ARGS)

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

# Real applications, each in a folder of its own, which only its child processes see.
PINS_sqlite-utils := sqlite-utils==4.4
PINS_django := Django==5.2.20
PINS_anki := anki==26.9.3
PINS_sqlite-vec := sqlite-vec==0.1.9 apsw==3.55.0.0
PINS_hermes := --ignore-requires-python --prefer-binary 'hermes-agent[mcp]==0.19.0'
PINS_llm := llm==0.36
PINS_ipython := ipython==9.19.1
PINS_beets := beets==2.14.1
INSTALL_APPLICATION = $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --target $(@D)

.cache/applications/%/installed: | .venv/installed
	rm -rf $(@D)
	$(INSTALL_APPLICATION) $(PINS_$*)
	touch $@

# Only what its data layer imports: all that it asks for comes to several gigabytes.
.cache/applications/open-webui/installed: | .venv/installed
	rm -rf $(@D)
	$(INSTALL_APPLICATION) --no-deps --ignore-requires-python open-webui==0.12.4
	$(INSTALL_APPLICATION) aiohttp==3.14.5 aiosqlite==0.22.1 alembic==1.18.4 authlib==1.7.2 bcrypt==5.0.0 \
		beautifulsoup4==4.14.3 fastapi==0.136.3 httpx==0.28.1 markdown==3.10.2 orjson==3.11.9 pillow==13.0.0 \
		python-mimeparse==2.0.0 python-socketio==5.16.2 pytz==2026.2 redis==8.0.1 requests==2.34.2 \
		'sqlalchemy[asyncio]==2.0.50' typer==0.29.5 uvicorn==0.54.0
	touch $@

.cache/applications/opencode/installed:
	npm install --silent --ignore-scripts --prefix $(@D) opencode-ai@1.18.33
	touch $@

.cache/applications/crush/installed:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge crush=0.46.1
	touch $@

.cache/litestream/bin/litestream:
	micromamba create --yes --quiet --prefix $(abspath .cache/litestream) --channel conda-forge litestream=0.5.10
