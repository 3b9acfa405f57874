#!/usr/bin/env python3
"""Make a virtual environment in which the official vLLM release runs on an AVX-512 CPU.

    scripts/vllm_cpu_env.py        # a few minutes and 3.3 GB; a second run returns at once

The PyPI wheel has no CPU kernels, and the upstream CPU build downloads oneDNN from GitHub. So this installs the wheel
unchanged and compiles just the attention, Mamba and sampling kernels from the release's source package. Head sizes 64
and 128 only; no MLA, no MoE.

The environment is $KVMESH_DEV_CACHE/vllm. kvmesh is not installed in it, so it serves any checkout: see `variables`.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

VLLM = "vllm==0.33.0"
TORCH = "torch==2.13.0"
KERNELS = [
    "activation", "cpu_attn", "cpu_isa", "layernorm", "mamba_cpu", "pos_encoding",
    "sampling_kernels", "shm", "spec_decode_utils", "utils",
]  # fmt: skip
REGISTRY_OPENING = "TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {"

CHECKOUT = Path(__file__).resolve().parents[1]
FOLDER = Path(os.environ.get("KVMESH_DEV_CACHE", "~/.cache/kvmesh-dev"), "vllm").expanduser().resolve()
PYTHON = FOLDER / "bin/python"
PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)}))


def variables() -> dict[str, str]:
    """What vLLM needs to find this checkout's client, run on a small machine, and keep to loopback."""
    return {
        "PYTHONPATH": os.pathsep.join(str(CHECKOUT / name) for name in ("client", "cuda_ops", "protos")),
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_CACHE_ROOT": str(FOLDER / "cache"),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def install_packages() -> None:
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts")
    run(*pip, "--no-deps", VLLM)
    # The wheel lists its platform-neutral needs first, then torch and the CUDA stack.
    needs = metadata.requires("vllm") or []
    neutral = needs[: next(i for i, need in enumerate(needs) if need.startswith("torch=="))]
    run(*pip, TORCH)  # first, so that nothing after it picks another build
    run(*pip, TORCH, "ninja", "unearth", *neutral)


def bindings_for_kept_kernels(cpu: Path) -> str:
    """Return the op registry without the ops whose source files are left out."""
    kept = "".join((cpu / f"{name}.cpp").read_text() for name in KERNELS)

    def keep_if_defined(registration: re.Match[str]) -> str:
        target = re.search(r"&\s*(?:\w+::)*(\w+)\s*\)\s*;$", registration[0])
        if not target or target[1] == "placeholder_op" or re.search(rf"\b{target[1]}\s*\(", kept):
            return registration[0]
        return ""

    head, tail = (cpu / "torch_bindings.cpp").read_text().split(REGISTRY_OPENING, 1)
    call = r'ops\.(?:def|impl)\((?:"(?:[^"\\]|\\.)*"|[^";])*\);'
    return head + REGISTRY_OPENING + re.sub(call, keep_if_defined, tail)


def compile_kernels(source: Path, library: Path) -> None:
    cpu, torch = source / "csrc/cpu", library.parents[1] / "torch"
    sys.path.insert(0, str(cpu))
    import generate_cpu_attn_dispatch as dispatch

    dispatch.HEAD_DIMS_32[:], dispatch.HEAD_DIMS_16[:] = [64, 128], []
    dispatch.main()
    (cpu / "kept_bindings.cpp").write_text(bindings_for_kept_kernels(cpu))
    (source / "pch.h").write_text("#include <torch/all.h>\n")
    flags = (
        "-std=gnu++20 -O2 -fPIC -fopenmp -w -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED "
        "-DPy_LIMITED_API=3 -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq "
        f"-I{source}/csrc -I{torch}/include -I{torch}/include/torch/csrc/api/include "
        f"-I{sysconfig.get_paths()['include']}"
    )
    units = [*KERNELS, "kept_bindings"]
    rules = [
        f"rule pch\n  command = g++ {flags} -x c++-header $in -o $out",
        f"rule cc\n  command = g++ {flags} -include pch.h -c $in -o $out",
        f"rule ld\n  command = g++ -shared -s -fopenmp $in -o $out -L{torch}/lib -ltorch -ltorch_cpu -lc10",
        "build pch.h.gch: pch pch.h",
        *(f"build {unit}.o: cc {cpu}/{unit}.cpp | pch.h.gch" for unit in units),
        f"build {library}: ld {' '.join(f'{unit}.o' for unit in units)}",
    ]
    (source / "build.ninja").write_text("\n".join(rules) + "\n")
    run(Path(sys.prefix) / "bin/ninja", "-j2", "-C", source)


def main() -> None:
    library = PACKAGES / "vllm/_C.abi3.so"  # the last thing to be made
    if library.exists() and (PACKAGES / f"{VLLM.replace('==', '-')}.dist-info").exists() and PYTHON.exists():
        return
    if Path(sys.prefix) != FOLDER:
        if "avx512bw" not in Path("/proc/cpuinfo").read_text():
            sys.exit("this build needs AVX-512; other processors need other flags and library names")
        venv.create(FOLDER, clear=True, symlinks=True, with_pip=True)
        run(PYTHON, __file__)
        return
    install_packages()
    with tempfile.TemporaryDirectory() as scratch:
        run(sys.executable, "-m", "unearth", "--no-binary", "--download", scratch, VLLM)
        run("tar", "-xf", next(Path(scratch).glob("*.tar.gz")), "-C", scratch)
        compile_kernels(next(Path(scratch).glob("vllm-*/csrc")).parent, library)


if __name__ == "__main__":
    main()
