"""`kvmesh demo`: a prompt computed beside one node is loaded beside another."""

import importlib.util
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvmesh_api.errors import Error, InvalidRequest, Unavailable
from kvmesh_api.sizes import format_size
from kvmesh_cli.local import LocalCluster, Process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(
    model: Annotated[str, typer.Option(help="A Hugging Face model, or a folder.")] = MODEL,
    host_memory: Annotated[str, typer.Option(help="For each of the two nodes. A larger model needs more.")] = "256MiB",
) -> None:
    """Compute a prompt beside one node, and reuse it beside another."""
    for module in ("transformers", "torch"):
        if not importlib.util.find_spec(module):
            raise ModuleNotFoundError(name=module)
    console = Console(markup=False, highlight=False)
    console.print(f"[1/4] Fetching {model}")
    folder = _fetch(model)

    with LocalCluster() as cluster:
        has_etcd = shutil.which("etcd")
        store = "etcd" if has_etcd else "its in-memory store, since etcd is not on PATH"
        console.print(f"[2/4] Starting nodes A and B, and a controller with {store}")
        controller = cluster.controller(etcd=cluster.etcd() if has_etcd else [])
        a, b = (cluster.node(name=name, controllers=[controller], host_memory=host_memory) for name in "AB")

        console.print("[3/4] Running the model beside node A, with nothing cached")
        cold = _run_engine(cluster, a, folder)
        console.print("[4/4] Running it in a new process beside node B")
        with b.admin() as admin:
            admin.link([a.address])
            warm = _run_engine(cluster, b, folder)
            transports = {peer.transport for peer in admin.status().nodes[0].peers if peer.received_bytes}

    console.print(_table(cold, warm, transports))
    console.print(f"Answer: {warm['answer']!r}")
    if not warm["sources"].get("peer"):
        reason = warm["uncached"] or f"node A cached {cold['stored_tokens']} tokens"
        raise Error(f"the engine beside node B did not reuse the prefix ({reason})")
    if warm["tokens"] != cold["tokens"]:
        raise Error(f"the two runs produced different tokens; the first answered {cold['answer']!r}")
    console.print("B reused A's prefix and produced the same tokens.")


def _fetch(model: str) -> str:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    try:
        files = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
        return str(snapshot_download(model, allow_patterns=files, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InvalidRequest(f"cannot fetch {model!r} ({reason}); --model also takes a folder") from None


def _run_engine(cluster: LocalCluster, node: Process, folder: str) -> Any:
    report = cluster.directory / f"engine-{node.name}.json"
    words = [sys.executable, "-m", "kvmesh_cli.demo_engine", folder, node.socket, report]
    engine = cluster.run(f"engine-{node.name}", words, "", wait=False)
    while engine.returncode is None:
        time.sleep(0.05)
    if engine.returncode:
        raise Unavailable(f"the engine beside node {node.name} failed: {engine.last_words()}")
    return json.loads(report.read_text())


def _table(cold: Any, warm: Any, transports: set[str]) -> Table:
    speedup = cold["first_token_s"] / warm["first_token_s"]
    speed = warm["loaded_bytes"] / warm["load_s"] / 1e9 if warm["load_s"] else 0
    table = Table(show_header=False)
    table.add_row("Device", warm["device"])
    table.add_row("Time to first token, cold", f"{cold['first_token_s'] * 1e3:,.0f} ms")
    table.add_row("Time to first token, from the peer", f"{warm['first_token_s'] * 1e3:,.0f} ms ({speedup:.1f}x)")
    table.add_row("Tokens reused", f"{warm['reused_tokens']:,} of {warm['prompt_tokens']:,}")
    table.add_row("Transport", ", ".join(sorted(transports)) or "none")
    table.add_row("Peer to model", f"{format_size(warm['loaded_bytes'])} at {speed:.2f} GB/s")
    return table
