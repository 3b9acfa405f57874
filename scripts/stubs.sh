#!/usr/bin/env bash
# Generate the gRPC stubs. With --check, fail if the committed ones differ.
set -euo pipefail
cd "$(dirname "$0")/.."

# An old grpcio-tools, in an environment of its own, makes stubs that load with every protobuf we support.
protoc=${KVMESH_DEV_CACHE:-$HOME/.cache/kvmesh-dev}/protoc
if [[ ! -e $protoc/.done ]]; then
  .venv/bin/python -m venv "$protoc"
  "$protoc/bin/pip" install --quiet grpcio-tools==1.71.0
  touch "$protoc/.done"
fi

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
generate() {
  "$protoc/bin/python" -m grpc_tools.protoc -I protos --plugin=protoc-gen-mypy=.venv/bin/protoc-gen-mypy \
    --plugin=protoc-gen-mypy_grpc=.venv/bin/protoc-gen-mypy_grpc "$@"
}
generate --python_out="$out" --mypy_out="quiet:$out" protos/kvmesh_api/v1/*.proto
# shellcheck disable=SC2046
generate --grpc_python_out="$out" --mypy_grpc_out="quiet:$out" $(grep -l '^service ' protos/kvmesh_api/v1/*.proto)

if [[ ${1:-} == --check ]]; then
  diff -rq -x '*.proto' -x __init__.py -x __pycache__ "$out/kvmesh_api/v1" protos/kvmesh_api/v1 ||
    { echo "The stubs are stale: run 'make stubs'." >&2; exit 1; }
else
  cp "$out"/kvmesh_api/v1/* protos/kvmesh_api/v1/
fi
