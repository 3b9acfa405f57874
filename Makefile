PYTHON ?= python3
# Tools and engine environments live here, so that they outlast a checkout.
export KVMESH_DEV_CACHE ?= $(HOME)/.cache/kvmesh-dev
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(KVMESH_DEV_CACHE)/tools/bin

VENV := .venv/.done

.PHONY: setup demo test lint format stubs etcd

setup: $(VENV)

# Torch goes in first, so that nothing after it picks another build.
$(VENV): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet "pip>=25.1"
	.venv/bin/pip install --quiet torch==2.13.0
	.venv/bin/pip install --quiet --group dev --editable ".[demo,gpu]"
	touch $@

demo: $(VENV)
	.venv/bin/kvmesh demo

etcd:
	scripts/install_tool.sh etcd etcd etcd-server

test: $(VENV) etcd
	.venv/bin/pytest -n 2 --dist worksteal

lint: $(VENV)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	scripts/stubs.sh --check

format: $(VENV)
	.venv/bin/ruff check --fix .
	.venv/bin/ruff format .

stubs: $(VENV)
	scripts/stubs.sh
