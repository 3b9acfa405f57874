#!/usr/bin/env bash
# Make sure that a program is on PATH: install_tool.sh PROGRAM CONDA_PACKAGE [DEBIAN_PACKAGE]
# "-" stands for no conda-forge package.
set -euo pipefail
program=$1 conda_package=$2 debian_package=${3:-}
prefix=${KVMESH_DEV_CACHE:-$HOME/.cache/kvmesh-dev}/tools
PATH=$PATH:$prefix/bin

command -v "$program" >/dev/null && exit
installer=$(command -v micromamba mamba conda | head -n 1 || true)
if [[ $installer && $conda_package != - ]]; then
  [[ -d $prefix/conda-meta ]] && verb=install || verb=create
  "$installer" "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$conda_package"
elif [[ $debian_package && $EUID == 0 ]] && command -v apt-get >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq "$debian_package"
else
  echo "The tests need $program. Put it on PATH, or get it in one of these ways:" >&2
  [[ $conda_package == - ]] || echo "  conda install -c conda-forge $conda_package" >&2
  [[ -z $debian_package ]] || echo "  sudo apt-get install $debian_package" >&2
  exit 1
fi
