"""Runs the `kvmesh` command, and gives it something to look at."""

import contextlib
import io
import json
import os
import sys
from typing import NamedTuple

import numpy as np
import pytest

import kvmesh
from kvmesh_cli.__main__ import main

COMMAND = [sys.executable, "-m", "kvmesh_cli"]
TOKENS = list(range(1000, 1800))  # three chunks, and a little more
TOKEN_LIST = ",".join(map(str, TOKENS))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        """What a successful command printed."""
        assert self.status == 0, self
        return self.out

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        """The one line that a failed command printed."""
        assert self.status != 0 and self.err.startswith("error: ") and self.err.count("\n") == 1, self
        return self.err


def clean_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")}
    # Never the default socket, where the developer may have a node of their own.
    return {**inherited, "KVMESH_SOCKET": "/nonexistent/node.sock", **{k: str(v) for k, v in variables.items()}}


def cli(*arguments, **variables):
    """Run the command's entry point in this process, which saves the imports."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        patch.setattr(sys, "argv", ["kvmesh", *map(str, arguments)])
        wanted = clean_environment(**variables)
        for name in os.environ.keys() - wanted.keys():
            patch.delenv(name)
        for name, value in wanted.items() - os.environ.items():
            patch.setenv(name, value)
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())


@contextlib.contextmanager
def engine(node, model="llama", *, dtype=np.float16, **options):
    """A registered cache of two small layers."""
    random = np.random.default_rng(0)
    layers = {f"layer.{index}": random.random((2, 128, 16, 2, 4)).astype(dtype) for index in range(2)}
    with kvmesh.connect(node.socket, timeout=20) as client:
        yield client.register(layers, model=model, block_tokens=16, block_axis=1, **{"weights": "w1", **options})


def store(cache, tokens=TOKENS, salt=""):
    assert cache.store(tokens, range(len(tokens) // 16), salt=salt).result() == len(tokens) // 256 * 256


def cached_tokens(cache, tokens=TOKENS, salt=""):
    with cache.lookup(tokens, salt=salt) as hit:
        return hit.tokens
