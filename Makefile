# Any Python 3 will do here. It only installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv cannot see the versions that pyenv has installed but not selected, unless they are on PATH.
PYENV_PATH := $(shell for directory in $$(pyenv root 2>/dev/null)/versions/*/bin; do printf ':%s' "$$directory"; done)
UV := PATH="$$PATH$(PYENV_PATH)" .venv-uv/bin/uv
CREATE_VENV := $(UV) venv --quiet --clear
INSTALL := $(UV) pip install --quiet --compile-bytecode
PYTEST := -m pytest --quiet --tb=short -n 2 --dist loadfile
QUICK_ON_JAX := tests/layers tests/training/test_optimizers.py
COLAB_PYTHON ?= 3.13
SERVING_VERSION := $(shell sed -n 's|^FROM tensorflow/serving:||p' export/Dockerfile)

.PHONY: demo install docs test test-slow test-serving test-browser test-colab

demo: install
	$(BIN)/nin train

install: $(VENV)/.installed

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	KERAS_BACKEND=tensorflow $(BIN)/python $(PYTEST) -m 'not slow and not serving and not browser'
	KERAS_BACKEND=jax $(BIN)/python $(PYTEST) -m core $(QUICK_ON_JAX)

docs: install
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

# Whole processes, several devices, the tutorials, the contract tests, and the notebooks that test-colab lacks.
test-slow: install
	KERAS_BACKEND=tensorflow $(BIN)/python $(PYTEST) --dist load -m slow -k 'not train_gpu and not train_tpu'
	KERAS_BACKEND=jax $(BIN)/python $(PYTEST) --dist load -m core -k 'not other_backend' $(addprefix --ignore=,$(QUICK_ON_JAX))

# Run SavedModels through the C++ loader of the TensorFlow version in the Dockerfile's server, which has no 3.14 build.
test-serving: install
	$(CREATE_VENV) --python 3.13 .venv-serving
	$(UV) pip install --quiet --python .venv-serving tensorflow-cpu==$(SERVING_VERSION) 'numpy<2.6'
	SERVING_PYTHON=$(abspath .venv-serving/bin/python) $(BIN)/python $(PYTEST) --dist load -m serving

# Run an export's nin.js and index.html on a local copy of the runtime. It needs Node.js 26, and Chromium on PATH.
test-browser: install
	$(INSTALL) --python $(VENV) playwright
	mkdir -p .venv-node && cp export/package.json .venv-node
	cd .venv-node && npm install --silent --no-package-lock --no-audit --no-fund
	$(BIN)/python -m pytest --quiet --tb=short tests/exporters/test_browser.py

# Build an environment like Colab's, let a notebook install the package into it, and run the core tests there.
# Then the TPU notebook, where there is no TensorFlow.
test-colab: .venv-uv/bin/uv
	$(CREATE_VENV) --python $(COLAB_PYTHON) .venv-colab
	$(UV) pip install --quiet --python .venv-colab --overrides .ci/colab-versions.txt --requirements .ci/colab-versions.txt \
		--requirements .ci/tpu-runtime.txt hypothesis odfpy openpyxl pytest-xdist xlwt
	.venv-colab/bin/python -m pytest --quiet --tb=short tests/docs/test_notebooks.py -k gpu
	KERAS_BACKEND=tensorflow .venv-colab/bin/python $(PYTEST) -m '(core or colab) and not slow'
	$(CREATE_VENV) --python $(COLAB_PYTHON) .venv-tpu
	$(UV) pip install --quiet --python .venv-tpu --constraint .ci/colab-versions.txt --requirements .ci/tpu-runtime.txt
	! .venv-tpu/bin/python -c 'import tensorflow' 2>/dev/null
	.venv-tpu/bin/python -m pytest --quiet tests/docs/test_notebooks.py -k tpu

# From another directory, since in this one pyenv's python3 fails if the version in .python-version is not installed.
.venv-uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml setup.cfg .python-version | .venv-uv/bin/uv
	$(UV) venv --quiet --allow-existing $(VENV)
	$(INSTALL) --python $(VENV) --editable '.[dev]'
	@# Only for its reader of TFLite metadata, which is plain Python.
	$(UV) pip install --quiet --no-deps --python-version 3.11 --python-platform linux --target $(VENV)/tflite-support tflite-support
	touch $@
