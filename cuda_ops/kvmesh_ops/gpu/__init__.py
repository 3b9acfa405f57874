"""All that touches a GPU. Import the modules here only when there is one, and after `require_extra()`."""

from importlib.util import find_spec


def require_extra() -> None:
    if not (find_spec("triton") and find_spec("cuda") and find_spec("cuda.bindings")):
        raise ValueError("using a GPU needs Triton and cuda-bindings: pip install 'kvmesh[gpu]'")
