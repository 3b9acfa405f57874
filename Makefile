PYTHON ?= python3
# Tools and engine environments live here, so that they outlast a checkout.
export KVMESH_DEV_CACHE ?= $(HOME)/.cache/kvmesh-dev
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(KVMESH_DEV_CACHE)/tools/bin
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv/.done

.PHONY: setup demo etcd test test-deploy test-engines test-faults test-gpu test-install faults soak bench lint format stubs dashboards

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

test-deploy: $(VENV) etcd
	scripts/install_tool.sh grpcurl grpcurl
	scripts/install_tool.sh helm kubernetes-helm
	scripts/install_tool.sh kubectl kubernetes-client
	scripts/install_tool.sh kube-apiserver kubernetes-server
	scripts/install_tool.sh prometheus prometheus prometheus
	.venv/bin/pytest tests/deploy

# Separate runs, since each imports another engine.
test-engines: $(VENV) etcd
	.venv/bin/pytest tests/engines/test_*.py
	scripts/sglang_env.sh
	$(KVMESH_DEV_CACHE)/sglang/bin/pytest tests/engines/sglang
	.venv/bin/python scripts/vllm_cpu_env.py
	.venv/bin/pytest tests/engines/vllm_scheduler
	.venv/bin/pytest tests/engines/vllm_real

test-faults: $(VENV) etcd
	scripts/install_tool.sh ip - iproute2
	.venv/bin/pytest tests/faults

faults: $(VENV) etcd
	PYTHONPATH=tests .venv/bin/python -m faults.run $(ARGS)

soak: $(VENV) etcd
	PYTHONPATH=tests .venv/bin/python -m faults.soak $(ARGS)

test-install: $(VENV) etcd
	.venv/bin/pytest tests/install

# No $(VENV): a GPU machine may have its own Python and no network.
test-gpu:
	scripts/test_gpu.sh

bench: $(VENV) etcd
	scripts/install_peers.sh
	.venv/bin/python -m benchmarks.compare $(SECTIONS)

dashboards: $(VENV)
	.venv/bin/python deploy/grafana/dashboards.py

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
