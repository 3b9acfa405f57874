"""What the connector costs real vLLM on a CPU, beside LMCache's.

It needs scripts/{vllm_cpu_env.py,install_peers.sh}.

python -m benchmarks.vllm_connector [hit] [misses] [scheduling]
"""

import json
import os
import re
import subprocess
import sys
from typing import Any

from scripts import vllm_cpu_env

from benchmarks.compare.kvmesh_driver import Node
from benchmarks.report import Figure, publish
from kvmesh_cli.local import LocalCluster

LMCACHE = vllm_cpu_env.FOLDER.with_name("peers") / "lmcache"
# LMCache's fastest settings on a CPU: its copies allocate a chunk at a time, which these keep out of mmap.
LMCACHE_VARIABLES = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_ARENA_MAX": "1",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PYTHONHASHSEED": "0",
}


def run_engine(measurement: str, connector: dict[str, Any], variables: dict[str, str]) -> dict[str, float]:
    config = json.dumps({"kv_role": "kv_both", **connector})
    command = [str(vllm_cpu_env.PYTHON), "-m", "benchmarks.vllm_engine", measurement, config]
    env = os.environ | vllm_cpu_env.variables() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not (line := re.search(r"^result (.*)$", done.stdout, re.MULTILINE)):
        raise SystemExit(done.stdout[-6000:])
    result: dict[str, float] = json.loads(line[1])
    return result


def with_kvmesh(measurement: str) -> dict[str, float]:
    with LocalCluster() as cluster:
        connector = {"kv_connector": "KVMeshConnector", "kv_connector_module_path": "kvmesh.vllm"}
        return run_engine(measurement, connector, {"KVMESH_SOCKET": str(Node(cluster, memory_bytes=1 << 30).socket)})


def with_lmcache(measurement: str) -> dict[str, float]:
    """Its server, with shared memory. vLLM's environment is left as it is, and borrows LMCache's for one run."""
    with LocalCluster() as cluster:
        port, http_port, metrics_port = (cluster.free_address().rpartition(":")[2] for _ in range(3))
        command = [LMCACHE / "bin/lmcache", "server", "--host", "127.0.0.1", "--port", port]
        command += ["--http-host", "127.0.0.1", "--http-port", http_port, "--prometheus-port", metrics_port]
        command += ["--l1-size-gb", "1", "--no-l1-use-lazy", "--eviction-policy", "LRU", "--disable-observability"]
        command += ["--supported-transfer-mode", "engine_driven", "--shm-name", f"kvmesh_benchmark_{port}"]
        cluster.run("lmcache", command, "Uvicorn running", env=LMCACHE_VARIABLES)
        connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": int(port)},
        }
        path = os.pathsep.join(map(str, [vllm_cpu_env.PACKAGES, *LMCACHE.glob("lib/*/site-packages")]))
        return run_engine(measurement, connector, LMCACHE_VARIABLES | {"PYTHONPATH": path})


def hit() -> list[Figure]:
    ours, theirs = with_kvmesh("hit"), with_lmcache("hit")
    name = "First token on a hit of 4,096 tokens"
    return [
        Figure(
            f"{name}, above vLLM's own hit", ours["extra_s"] * 1e3, "ms", "LMCache", theirs["extra_s"] * 1e3, 2, True
        ),
        Figure(name, (ours["own_s"] + ours["extra_s"]) * 1e3, "ms", "cold", ours["cold_s"] * 1e3, lower_is_better=True),
    ]


def misses() -> list[Figure]:
    percent = with_kvmesh("misses")["share"] * 100
    return [Figure("Share of the engine's CPU time, with no hits", percent, "%", target=2, lower_is_better=True)]


def scheduling() -> list[Figure]:
    step_us = with_kvmesh("scheduling")["step_s"] * 1e6
    return [Figure("Scheduler time a step, 64 running requests", step_us, "us", target=100, lower_is_better=True)]


if __name__ == "__main__":
    parts = {"hit": hit, "misses": misses, "scheduling": scheduling}
    publish("vllm_connector", [figure for name in sys.argv[1:] or parts for figure in parts[name]()])
