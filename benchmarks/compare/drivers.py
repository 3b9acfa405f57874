"""Running each system's driver, in its own environment and in a network namespace that has only loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.report import OUTPUT

# Mooncake binds wildcard addresses, and no peer is to reach out or be reached. Nodes choose Reno over BBR for
# themselves, so within the namespace everyone gets it.
_SET_UP = 'PATH=$PATH:/usr/sbin; ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec "$@"'
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", _SET_UP, "-"]
_PEERS = Path(os.environ.get("KVMESH_DEV_CACHE", Path.home() / ".cache/kvmesh-dev")) / "peers"

_SHARED = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "OPENBLAS_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}
_SETTINGS = {
    "kvmesh": {},
    "LMCache": {
        "LMCACHE_TRACK_USAGE": "false",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
        "LMCACHE_LOG_LEVEL": "WARNING",
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "2",
        # Its copies allocate a chunk-sized buffer each; these keep the buffers from being mapped afresh.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
        "MALLOC_ARENA_MAX": "1",
    },
    "Mooncake": {
        "MC_FORCE_TCP": "1",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_SLICE_SIZE": "1048576",
        "MC_STORE_MEMCPY": "1",
        "MC_STORE_CLIENT_METRIC": "0",
        "GLOG_minloglevel": "2",
    },
}
SYSTEMS = tuple(_SETTINGS)


def measure(system: str, section: str) -> dict[str, float]:
    python = sys.executable if system == "kvmesh" else _PEERS / system.lower() / "bin/python"
    log = OUTPUT / "logs" / f"{section}-{system}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    output = log.with_suffix(".json")
    command = [*_ISOLATED, python, "-m", f"benchmarks.compare.{system.lower()}_driver", section, output]
    with log.open("w") as file:
        environment = os.environ | _SHARED | _SETTINGS[system]
        driver = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        driver.wait()
    finally:
        _stop_group(driver)
    if driver.returncode:
        sys.exit(f"{log.read_text()[-2000:]}\n{system} failed in the {section} section; its log is {log}")
    figures: dict[str, float] = json.loads(output.read_text())
    return figures


def _stop_group(driver: "subprocess.Popen[bytes]") -> None:
    """Gently at first, so that servers remove their shared memory."""
    with suppress(ProcessLookupError):
        os.killpg(driver.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            driver.wait(20)
        os.killpg(driver.pid, signal.SIGKILL)
