import shutil

import numpy as np
import pytest
import torch

from kvmesh import identity
from kvmesh.identity import fingerprint
from kvmesh_api.errors import InvalidRequest


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(identity, "_PIECE_BYTES", 16)


def test_a_fingerprint_is_the_same_in_every_process_and_release():
    assert fingerprint([("w", np.arange(6, dtype="<i4").reshape(2, 3))]) == "d9eadde5f0b4e073f0f5c630cdf41ba1"


@pytest.mark.parametrize("shape", [(), (37,), (9, 5), (2, 3, 11)])
def test_every_item_of_a_tensor_counts(small_pieces, shape):
    tensor = torch.zeros(shape, dtype=torch.bfloat16)
    seen = {fingerprint([("w", tensor)])}
    for position in range(tensor.numel()):
        tensor.view(-1)[position] = 1
        seen.add(fingerprint([("w", tensor)]))
    assert len(seen) == tensor.numel() + 1


def test_names_shapes_and_dtypes_count():
    zeros = torch.zeros(8)
    cases = [("a", zeros), ("b", zeros), ("a", zeros.view(2, 4)), ("a", zeros.int()), ("a", zeros[:0])]
    cases += [("a", zeros.to(kind)) for kind in (torch.float8_e4m3fn, torch.float8_e5m2, torch.bool)]
    assert len({fingerprint([case]) for case in cases}) == len(cases)


def test_strides_order_and_library_do_not_count(small_pieces):
    a, b = torch.randn(7, 9), torch.randn(5, 3)[:1, 0]
    expected = fingerprint([("a", a), ("b", b)])
    assert fingerprint({"b": b.clone(), "a": a.T.contiguous().T}) == expected
    assert fingerprint([("a", np.asfortranarray(a.numpy())), ("b", b.numpy())]) == expected


def test_a_module_covers_buffers_that_its_state_leaves_out():
    module = torch.nn.Linear(3, 3)
    module.register_buffer("table", torch.zeros(3), persistent=False)
    before = fingerprint(module)
    module.table[1] = 1
    assert fingerprint(module) != before


def test_a_folder_is_known_by_its_contents_alone(small_pieces, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    (first / "inner").mkdir(parents=True)
    (first / "inner" / "weights").write_bytes(bytes(40))
    (tmp_path / "blob").write_text("{}")
    (first / "config").symlink_to(tmp_path / "blob")
    shutil.copytree(first, second)
    (second / ".lock").write_text("now")
    assert fingerprint(first) == fingerprint(str(second))
    assert fingerprint(first / "config") == fingerprint(tmp_path / "blob")

    seen = {fingerprint(first)}
    for position in range(40):
        (second / "inner" / "weights").write_bytes(bytes(position) + b"x" + bytes(39 - position))
        seen.add(fingerprint(second))
    assert len(seen) == 41


def test_what_cannot_be_read_is_refused(tmp_path):
    for weights, reason in [
        (tmp_path / "absent", "cannot read"),
        (tmp_path, "no weights"),
        (torch.nn.Linear(2, 2, device="meta"), "not loaded"),
        ([("w", object())], "not a tensor"),
        (7, "must be a module"),
        ([np.ones((2, 5000))], "must be a module"),
        (torch.nn.Linear(3, 3).parameters(), "must be a module"),
        ([(np.ones(5000), np.ones(3))], "must be a module"),
        ("", "is empty"),
    ]:
        with pytest.raises(InvalidRequest, match=reason):
            fingerprint(weights)
