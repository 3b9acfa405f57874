"""Fingerprints of weights: SHA-256 over every byte, in pieces that threads share out."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kvmesh_api.errors import InvalidRequest

if TYPE_CHECKING:
    import torch

_PIECE_BYTES = 8 << 20
_MAX_THREADS = 16

_Piece: TypeAlias = Callable[[], Any]
"""Returns the next bytes to hash, as a buffer. It runs on a thread, so that only a few pieces are copied at once."""


def fingerprint(weights: "torch.nn.Module | Iterable[tuple[str, Any]] | str | Path") -> str:
    """Identify a module, named tensors, or a checkpoint's file or folder, by contents alone.

    Names, dtypes and shapes count; devices, strides, order and the checkpoint's own path do not. Files and the
    tensors loaded from them have different fingerprints.
    """
    if isinstance(weights, str) and not weights:
        raise InvalidRequest("the path of the weights is empty")
    whole = hashlib.sha256()
    try:
        pieces = list(_of_path(Path(weights)) if isinstance(weights, str | os.PathLike) else _of_named(weights))
        if not pieces:
            raise InvalidRequest("there are no weights to fingerprint")
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as threads:
            for digest in threads.map(lambda piece: hashlib.sha256(piece()).digest(), pieces):
                whole.update(digest)
    except OSError as error:
        raise InvalidRequest(f"cannot read the weights: {error}") from None
    return whole.hexdigest()[:32]


def _label(*fields: object) -> _Piece:
    return ascii(fields).encode


def _of_path(root: Path) -> Iterator[_Piece]:
    for name in _files_under(root) if root.is_dir() else [""]:
        size_bytes = (root / name).stat().st_size
        yield _label(name, size_bytes)
        yield from (partial(_read, root / name, offset) for offset in range(0, size_bytes, _PIECE_BYTES))


def _files_under(root: Path) -> list[str]:
    """Hidden files are left out: download tools keep times and locks in them."""

    def fail(error: OSError) -> None:
        raise error

    names = []
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [os.path.relpath(os.path.join(folder, name), root) for name in files if not name.startswith(".")]
    return sorted(names)


def _read(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_PIECE_BYTES)


def _of_named(weights: Any) -> Iterator[_Piece]:
    if hasattr(weights, "state_dict"):
        # Each lacks something: the state has the scales of quantized layers, and the buffers have RoPE's tables.
        weights = {**dict(weights.named_buffers()), **weights.state_dict(keep_vars=True)}
    items = weights.items() if hasattr(weights, "items") else weights
    named = list(items) if isinstance(items, Iterable) else [items]
    # A bare tensor of two rows would pass for a pair, and its first row would count only as far as it is printed.
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in named):
        raise InvalidRequest(
            f"weights must be a module, (name, tensor) pairs or a path, not this {type(weights).__name__}"
        )
    for name, value in sorted(named, key=lambda pair: pair[0]):
        yield from _of_value(name, value)


def _of_value(name: str, value: Any) -> Iterator[_Piece]:
    if hasattr(value, "__tensor_flatten__"):  # a quantized or distributed tensor, which wraps plain ones
        yield _label(name, type(value).__name__, tuple(value.shape))
        for inner in value.__tensor_flatten__()[0]:
            if hasattr(getattr(value, inner), "dtype"):
                yield from _of_value(f"{name}.{inner}", getattr(value, inner))
    elif hasattr(value, "detach"):
        yield from _of_tensor(name, value.detach())
    elif isinstance(value, np.ndarray):
        yield _label(name, str(value.dtype), value.shape)
        yield from _split(value, lambda part: np.ascontiguousarray(part).reshape(-1).view(np.uint8))
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from _of_value(f"{name}.{position}", item)
    elif value is None or isinstance(value, str | bytes | int | float) or type(value).__name__ == "dtype":
        yield _label(name, value)
    else:
        raise InvalidRequest(f"cannot fingerprint {name!r}, which is a {type(value).__name__} and not a tensor")


def _of_tensor(name: str, tensor: "torch.Tensor") -> Iterator[_Piece]:
    import torch

    def host_bytes(part: torch.Tensor) -> Any:
        flat = part.reshape(-1).contiguous()
        # A single item counts as contiguous whatever its stride, which a view as bytes refuses.
        return flat.as_strided(flat.shape, (1,)).view(torch.uint8).cpu().numpy()

    if tensor.is_meta:
        raise InvalidRequest(f"cannot fingerprint {name!r}, which is not loaded; fingerprint its checkpoint instead")
    yield _label(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    if tensor.is_cuda:  # our threads do not see the caller's stream
        torch.cuda.current_stream(tensor.device).synchronize()
    yield from _split(tensor.dequantize() if tensor.is_quantized else tensor.to_dense(), host_bytes)


def _split(array: Any, host_bytes: Callable[[Any], Any]) -> Iterator[_Piece]:
    """Cut along the leading axes, which needs no copy whatever the strides are."""
    if array.nbytes <= _PIECE_BYTES:
        yield partial(host_bytes, array)
    elif rows := _PIECE_BYTES // (array.nbytes // len(array)):
        yield from (partial(host_bytes, array[start : start + rows]) for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _split(row, host_bytes)
