"""Hit rate against capacity, as bars in a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from kvmesh_cli.replay.simulation import Outcome


def plot(outcomes: Sequence[Outcome], unlimited_hit_rate: float) -> None:
    """A full bar is the hit rate of a cache that never evicts."""
    routed = len(outcomes[0].node_requests) > 1
    table = Table(box=None, pad_edge=False)
    table.add_column("chunks", justify="right", no_wrap=True)
    table.add_column("hit rate", justify="right", no_wrap=True)
    if routed:
        table.add_column("busiest node: requests, chunks", justify="right")
    table.add_column("")

    def add(capacity: str, hit_rate: float, load: str) -> None:
        bar = ProgressBar(unlimited_hit_rate or 1, hit_rate, width=48, complete_style="cyan", finished_style="green")
        table.add_row(capacity, f"{hit_rate:.1%}", *[load] * routed, bar)

    for one in outcomes:
        load = f"{one.busiest_by_requests:.2f}x, {one.busiest_by_chunks:.2f}x the mean"
        add(f"{one.capacity_chunks:,}", one.hit_rate, load)
    add("unlimited", unlimited_hit_rate, "")
    Console(highlight=False).print(table)
