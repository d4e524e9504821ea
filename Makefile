# Every target installs what it needs into .venv. The only prerequisite is Python 3.14 or later.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
NEWEST_PYTHON ?= 3.15
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test lint format soak smoke smoke-lowest smoke-newest smoke-client image openapi constraints
.PHONY: bench bench-learning bench-peers bench-clock bench-bsuite
.PHONY: bench-features bench-features-peers bench-features-long-log

run: .venv/runtime
	$(BIN)/monteq serve

test: .venv/tools
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: .venv/tools
	$(BIN)/python -m benchmarks.speed $(ONLY)

soak: .venv/tools
	$(BIN)/python -m tests.faults.soak $(ONLY)

# A few of the tests, with the lowest versions that pyproject.toml allows and on the newest Python.
smoke: smoke-lowest smoke-newest smoke-client
smoke-lowest: INTERPRETER = $(BIN)/python
smoke-lowest: REQUIREMENTS = --resolution lowest-direct --editable '.[gymnasium,minari]'
smoke-newest: INTERPRETER = $(NEWEST_PYTHON)
# Minari needs h5py, which has no wheel for Python 3.15 yet.
smoke-newest: REQUIREMENTS = --editable '.[gymnasium]'
smoke-newest: TEST_FILTER = -k 'not minari'
smoke-lowest smoke-newest: .venv/tools
	$(BIN)/uv venv --quiet --clear --python $(INTERPRETER) .venv-$@
	$(BIN)/uv pip install --quiet --python .venv-$@ $(REQUIREMENTS)
	$(BIN)/uv pip install --quiet --python .venv-$@ hypothesis psutil pytest
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-$@/numba .venv-$@/bin/pytest --quiet -o filterwarnings= \
		-p no:cacheprovider $(TEST_FILTER) @tests/deployment/smoke.txt

# Install monteq-client alone from a wheel, an sdist and a git URL, and train through each.
smoke-client: .venv/tools
	NEWEST_PYTHON=python$(NEWEST_PYTHON) $(BIN)/pytest --quiet -rP tests/deployment/smoke_client.py

image:
	docker/try-without-an-engine.sh

openapi: .venv/runtime
	$(BIN)/python -c 'import json, monteq.api.app as app; print(json.dumps(app.build_openapi_document(), indent=2))' > docs/openapi.json

# For instance: make bench-learning OPTIONS='Taxi-v4 --algorithm mc_control'
bench-learning: .venv/tools
	$(BIN)/python -m benchmarks.learning $(OPTIONS)

bench-peers: .venv/tools
	$(BIN)/python -m benchmarks.learning.tune_peers $(OPTIONS)

bench-clock: .venv/tools .venv-qlearning/tools
	$(BIN)/python -m benchmarks.learning.clock --rival-python .venv-qlearning/bin/python $(OPTIONS)

bench-bsuite: .venv-bsuite/tools
	.venv-bsuite/bin/python -m benchmarks.learning.bsuite_scores $(OPTIONS)

# For instance: make bench-features OPTIONS='Acrobot-v1 --seeds 0 1 --until stability'
bench-features: .venv-box2d/tools
	OPENBLAS_NUM_THREADS=1 .venv-box2d/bin/python -m benchmarks.features $(OPTIONS)
	.venv-box2d/bin/python -m benchmarks.features.report

bench-features-peers: .venv-sb3/tools
	OMP_NUM_THREADS=1 .venv-sb3/bin/python -m benchmarks.features.offer_peers
	OMP_NUM_THREADS=1 .venv-sb3/bin/python -m benchmarks.features.sb3_peers $(OPTIONS)

bench-features-long-log: .venv/tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.features.long_log $(OPTIONS)

# LunarLander needs Box2D, which has no wheel for Python 3.14 and so needs a C++ compiler.
define create-box2d-environment
$(PYTHON) -m venv $(@D)
$(@D)/bin/pip install --quiet swig setuptools wheel pygame-ce
PATH="$(CURDIR)/$(@D)/bin:$$PATH" $(@D)/bin/pip install --quiet --no-build-isolation box2d-py==2.3.8
endef

.venv-box2d/tools: pyproject.toml constraints.txt
	$(create-box2d-environment)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --group dev --editable '.[gymnasium]'
	touch $@

# PyTorch takes about 3 GB. Only the YAML files of rl_zoo3 are read.
.venv-sb3/tools:
	$(create-box2d-environment)
	$(@D)/bin/pip install --quiet stable-baselines3==2.9.2 scikit-learn==1.10.0 pyyaml
	$(@D)/bin/pip install --quiet --no-deps rl_zoo3==2.9.2
	touch $@

# bsuite depends on pandas, plotnine and scikit-image, which nothing else needs.
.venv-bsuite/tools: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bsuite
	.venv-bsuite/bin/pip install --quiet --constraint constraints.txt --editable . bsuite==0.3.6
	touch $@

# The baseline needs an older Gymnasium, so it cannot share the service's environment.
.venv-qlearning/tools:
	$(PYTHON) -m venv .venv-qlearning
	.venv-qlearning/bin/pip install --quiet bettermdptools==0.11.0
	touch $@

# Pin the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .venv-pins
	.venv-pins/bin/pip install --quiet --group dev --editable '.[gymnasium,minari]'
	.venv-pins/bin/pip freeze --exclude-editable > constraints.txt
	rm -r .venv-pins

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(INSTALL) --editable '.[gymnasium]'
	touch $@

# Only the data files of icu-sepsis are read, so its dependency on the old gym is not installed.
# The client generator pins older httpx and typer versions, so it gets a separate environment.
.venv/tools: .venv/runtime
	$(INSTALL) --group dev
	$(INSTALL) --no-deps icu-sepsis==2.0.1
	$(BIN)/python -m venv .venv/generator
	.venv/generator/bin/pip install --quiet openapi-python-client==0.29.1
	ln -sf ../generator/bin/openapi-python-client $(BIN)/
	touch $@
