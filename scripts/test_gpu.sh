#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, from this checkout, with no network. $GPU_PYTHON chooses the Python, and
# $WHEELS names a folder of wheels for what that Python lacks; they go under build/, not into its environment.
set -euo pipefail
cd "$(dirname "$0")/.."
site=$PWD/build/gpu-site
export PYTHONPATH=$(printf "$PWD/%s:" cli client controller cuda_ops protos services)$site${PYTHONPATH:+:$PYTHONPATH}

# The Makefile puts .venv first on PATH, and its torch may be a CPU build; so try each python3 there.
mapfile -t candidates < <(if [[ ${GPU_PYTHON:-} ]]; then echo "$GPU_PYTHON"; else type -ap python3; fi)
python=
for candidate in "${candidates[@]}"; do
  if "$candidate" -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    python=$candidate
    break
  fi
done
if [[ -z $python ]]; then
  echo "make test-gpu needs an NVIDIA GPU and a CUDA build of torch. None of these has both: ${candidates[*]}" >&2
  exit 1
fi

if [[ ${WHEELS:-} ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --upgrade --target "$site" "$WHEELS"/*.whl
fi
if ! "$python" -c 'import cuda.bindings, kvmesh_node.node, pytest, pytest_timeout, transformers, triton, typer'; then
  echo "$python lacks a package; install it, or put its wheel in a folder and set WHEELS (see docs/gpu.md)" >&2
  exit 1
fi

status=0
"$python" -m pytest tests/gpu || status=$?
"$python" -m benchmarks.gpu || status=$?
exit $status
