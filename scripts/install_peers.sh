#!/usr/bin/env bash
# Install the systems that `make bench` compares with, each in its own environment.
set -euo pipefail
peers=${KVMESH_DEV_CACHE:-$HOME/.cache/kvmesh-dev}/peers

if [[ ! -e $peers/lmcache/.done ]]; then
  python3 -m venv "$peers/lmcache"
  "$peers/lmcache/bin/pip" install --quiet torch==2.13.0
  # Its dependencies are listed by hand, to leave out a CUDA stack that its CPU paths never import.
  "$peers/lmcache/bin/pip" install --quiet aiofile aiofiles aiohttp blake3 cachetools cryptography fastapi \
    grpcio==1.78.0 grpcio-observability==1.78.0 httptools httpx msgspec numba 'numpy<=2.2.6' nvtx \
    'opentelemetry-api<=1.40.0' opentelemetry-exporter-otlp 'opentelemetry-exporter-prometheus<=0.61b0' \
    opentelemetry-sdk 'prometheus_client<=0.24.1' 'protobuf>=6.31.1,<7' psutil py-cpuinfo pyyaml pyzmq redis requests \
    safetensors 'setuptools<81' sortedcontainers 'transformers>=5.4' uvicorn
  "$peers/lmcache/bin/pip" install --quiet --no-deps lmcache==0.5.6 nixl==1.5.2 nixl-cu12==1.5.2
  touch "$peers/lmcache/.done"
fi

if [[ ! -e $peers/mooncake/.done ]]; then
  python3 -m venv "$peers/mooncake"
  "$peers/mooncake/bin/pip" install --quiet mooncake-transfer-engine-non-cuda==0.3.13.post1 numpy
  touch "$peers/mooncake/.done"
fi

# Mooncake links to libibverbs, and `ip` brings up loopback in the benchmark's network namespace.
PATH=$PATH:/usr/sbin:/sbin
if ! command -v ip >/dev/null || [[ $(ldconfig -p) != *libibverbs.so.1* ]]; then
  if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
    echo "make bench needs the system packages iproute2 and libibverbs1; please install them" >&2
    exit 1
  fi
  apt-get update -qq && apt-get install -y -qq iproute2 libibverbs1
fi
