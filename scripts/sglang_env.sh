#!/usr/bin/env bash
# Build an environment in which SGLang's cache controller and host pools run on a CPU, with this checkout in it.
# SGLang's own dependencies are a CUDA stack of many gigabytes, so it gets only those that these modules import.
set -euo pipefail
home=${KVMESH_DEV_CACHE:-$HOME/.cache/kvmesh-dev}/sglang
pip=("$home/bin/pip" install --quiet --no-compile --no-warn-conflicts)

if ! cmp -s "$0" "$home/built-by"; then
  "${PYTHON:-python3}" -m venv --clear "$home"
  "${pip[@]}" torch==2.13.0
  "${pip[@]}" apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 openai==2.8.0 transformers==5.19.0 \
    aiohttp dill einops fastapi gguf ipython msgspec orjson partial-json-parser pillow psutil pybase64 \
    pytest pytest-timeout python-dateutil pyzmq requests sentencepiece triton
  "${pip[@]}" --no-deps sglang==0.5.23
  cp "$0" "$home/built-by"
fi
"${pip[@]}" --editable "$(dirname "$0")/..[server]"
