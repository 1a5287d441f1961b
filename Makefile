PYTHON ?= python3
PYTHON314 ?= python3.14
BIN := $(CURDIR)/.venv/bin
COMPILED := $(CURDIR)/.venv/compiled
PYTEST_OPTIONS := --numprocesses auto --maxprocesses 4

.PHONY: demo test test-compiled lint docs bench bench-install

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.test tests/node/node_modules
	$(BIN)/python -m pytest $(PYTEST_OPTIONS)

# From the build's directory, or the checkout's server_stub would come first on sys.path.
test-compiled: .venv/.test tests/node/node_modules .venv/compiled
	cd $(COMPILED) && PYTHONPATH=$(COMPILED):$(CURDIR) $(BIN)/python -m pytest $(PYTEST_OPTIONS) \
		--compiled $(CURDIR)/tests

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do $(BIN)/mypy --platform $$platform || exit; done
	$(BIN)/lint-imports --no-cache

docs: .venv/.lint
	$(BIN)/mkdocs build --strict

bench: bench-install .venv/compiled
	$(BIN)/python -m benchmarks --build $(COMPILED) $(ARGS)

bench-install: .venv/.bench .venv/py314/.installed

# For peers that have no Python 3.15 build. Without it, the benchmarks report them as skipped.
.venv/py314/.installed: pyproject.toml
	if $(PYTHON314) -c "" 2>/dev/null; then \
		$(PYTHON314) -m venv $(@D) && \
		$(@D)/bin/python -m pip install --quiet --group bench-py314 && \
		touch $@; \
	else echo "$(PYTHON314) not found: peers that require Python 3.14 are skipped"; fi

# The JSON-RPC tests have a Node.js client. Without npm they skip, or fail in CI.
tests/node/node_modules: tests/node/package.json
	if command -v npm >/dev/null; then \
		cd $(@D) && npm install --silent --no-audit --no-fund --no-package-lock && \
		touch node_modules; \
	else echo "npm not found: the tests that need Node.js are skipped"; fi

.venv/compiled: .venv/.base hatch_build.py $(shell find src server_stub -name '*.py')
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ .
	touch $@

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable ".[typed,cli,otel,resp]" --group $*
	touch $@
