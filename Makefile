# Each target builds its own venv, so python3 and make are all that is needed.
PYTHON ?= python3
VENVS ?= .venv
CONSTRAINTS ?= constraints/tested.txt
TEST_EXTRAS ?= cli,keras,test,lint
# pip compiles nothing, since few of the modules that it installs are ever imported. Python must then
# be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

OLDEST = VENVS=.venv-floors PYTHON=$(shell .ci/find-python 3.11 3.12) CONSTRAINTS=constraints/floors.txt
NEWEST = VENVS=.venv-newest PYTHON=$(shell .ci/find-python 3.13 3.12)
# Whatever `pip install .` gets today. Flax may not work with that JAX yet, so it is left out.
PLAIN = VENVS=.venv-plain PYTHON=$(shell .ci/find-python 3.13 3.12) CONSTRAINTS= TEST_EXTRAS=test
WITHOUT_FLAX = $(shell grep -LE '^(from|import) flax' tests/library/test_*.py | grep -v _keras)
# What rests on another package's behaviour: Flax's boxes, Keras's internals and the stored formats.
ON_NEWEST = $(patsubst %,tests/library/test_%.py,frameworks keras released_library) \
	tests/commands/test_released_commands.py
# Here JAX's meshes, Optax, Keras's files and the libraries that read data differ too.
ON_OLDEST = $(ON_NEWEST) $(patsubst %,tests/library/test_%.py,sharding contracts keras_loading) \
	$(patsubst %,tests/commands/test_%.py,config corpora data inspect)
NUMERICS = $(patsubst %,tests/library/test_%.py,limit measurements optimizers paced pieces)

.PHONY: demo docs lint test test-versions test-oldest test-newest test-plain test-all test-gpu
.PHONY: venvs venv-oldest venv-newest venv-plain
demo: $(VENVS)/demo/ready
	$(VENVS)/demo/bin/hilbert-head compare --config demo

test: $(VENVS)/test/ready
	$(VENVS)/test/bin/python -m pytest -q -n 2 --dist worksteal $(TESTS)

# These run side by side, one process each, so that none imports or traces anything twice.
test-versions:
	$(MAKE) -j 2 --output-sync=recurse test-plain test-oldest test-newest
test-oldest:
	$(MAKE) test $(OLDEST) TESTS="-n 0 $(ON_OLDEST)"
test-newest:
	$(MAKE) test $(NEWEST) TESTS="-n 0 $(ON_NEWEST)"
test-plain:
	$(MAKE) test $(PLAIN) TESTS="-n 0 $(WITHOUT_FLAX)"

# An empty XLA_FLAGS leaves XLA's optimisation on, as users have it.
test-all:
	$(MAKE) test TESTS=--all
	$(MAKE) test $(OLDEST) TESTS="--all tests/library tests/commands --ignore=tests/commands/test_training.py"
	XLA_FLAGS= $(MAKE) test $(NEWEST) TESTS="--all $(NUMERICS)"
	$(MAKE) test $(NEWEST) TESTS="--all tests/library $(NUMERICS:%=--ignore=%)"

# This installs nothing, so that it needs no network. $(PYTHON) must have JAX for CUDA, and the
# project's cli and test extras.
test-gpu:
	$(PYTHON) -m benchmarks.on_gpu $(STAGES)

lint: $(VENVS)/test/ready
	$(VENVS)/test/bin/ruff check .
	$(VENVS)/test/bin/ruff format --check .
	$(VENVS)/test/bin/mypy

docs: $(VENVS)/docs/ready
	rm -rf build/pages
	mkdir -p build/pages
	tar c *.md docs notebooks benchmarks/*.md integrations/*.md studies/*.md | tar x -C build/pages
	$(VENVS)/docs/bin/mkdocs build

venvs: $(VENVS)/test/ready venv-oldest venv-newest venv-plain $(VENVS)/docs/ready
venv-oldest:
	$(MAKE) $(OLDEST) .venv-floors/test/ready
venv-newest:
	$(MAKE) $(NEWEST) .venv-newest/test/ready
venv-plain:
	$(MAKE) $(PLAIN) .venv-plain/test/ready

$(VENVS)/demo/ready: EXTRAS = cli
$(VENVS)/docs/ready: EXTRAS = docs
$(VENVS)/test/ready: EXTRAS = $(TEST_EXTRAS)
$(VENVS)/%/ready: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile $(CONSTRAINTS:%=--constraint %) --editable '.[$(EXTRAS)]'
	touch $@
