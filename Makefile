# Each target builds its own venv, so python3 and make are all that is needed.
PYTHON ?= python3
VENVS ?= .venv
CONSTRAINTS ?= constraints/tested.txt

.PHONY: demo test lint
demo: $(VENVS)/demo/ready
	$(VENVS)/demo/bin/hilbert-head compare --config demo

test: $(VENVS)/test/ready
	$(VENVS)/test/bin/python -m pytest -q -n 2 $(TESTS)

lint: $(VENVS)/test/ready
	$(VENVS)/test/bin/ruff check .
	$(VENVS)/test/bin/ruff format --check .
	$(VENVS)/test/bin/mypy

$(VENVS)/demo/ready: EXTRAS = cli
$(VENVS)/test/ready: EXTRAS = cli,keras,test,lint
$(VENVS)/%/ready: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@
