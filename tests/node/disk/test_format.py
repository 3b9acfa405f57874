"""format1/ was written by the first release, and is never written again. Every later release must open it whole."""

import shutil
from pathlib import Path

from kvmesh_api.keys import namespace_digest
from support.disk_rig import TENANT, errors, in_loop, keys_of, opened


@in_loop
async def test_a_format_1_directory_opens_whole(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "disk")
    chat, window, before = keys_of("chat", 3), keys_of("window", 2), errors("damaged")
    async with opened(directory) as rig:
        assert set(rig.disk.keys()) == {*chat, *window}
        assert all(await rig.load(chat, 1000) + await rig.load(window, 5000))
        assert rig.disk.describe(chat[2]) == (chat[1][16:], TENANT)
        (namespace,) = rig.disk.namespaces()
    assert (namespace.model.name, namespace.rank, namespace.chunk_bytes) == ("fixture", 1, 1000)
    assert namespace_digest(namespace.model, 1, 0).hex() == "a85ecb016b0067ac51a295a16023ccaa"
    assert errors("damaged") == before
