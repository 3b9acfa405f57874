import re

import pytest

from kvmesh_ops.gpu.kernel import Variant, compile_kernel


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernel_builds_with_16_byte_copies_and_the_arguments_that_we_pass(capability):
    kernel = compile_kernel(Variant(aligned_bytes=16, piece_bytes=4096), capability)
    ptx = kernel.asm["ptx"]
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert set(re.findall(r"st\.global\.(\S+)", ptx)) == {"v4.b32"}
    assert "ld.global.v4.b32" in ptx
    assert len(re.findall(r"\.param \.[ub]64", ptx)) == ptx.count(".param .") <= 3
    assert kernel.metadata.shared == kernel.metadata.global_scratch_size == 0


def test_the_kernel_builds_for_unaligned_bytes():
    assert "st.global.b8" in compile_kernel(Variant(aligned_bytes=1, piece_bytes=2), 90).asm["ptx"]
