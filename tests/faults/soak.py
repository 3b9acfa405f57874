"""Runs a cluster at ten times its capacity, with a greedy and a stuck client, and checks that nothing grows."""

import argparse
import secrets
import statistics
import sys
import time
from collections import Counter, defaultdict

import psutil

from faults import network, rig
from faults.checker import Checker
from faults.worker import Violation
from support.nodes import status

HOST_BYTES, DISK_BYTES = 32 << 20, 32 << 20
_SAMPLES = 60
_PERIOD_S = 120
# What the last third of the run may add to the middle third: a share, and an amount. The first third is warm-up.
_GROWTH = {"RSS MiB": (0.03, 3), "descriptors": (0, 8), "threads": (0, 4), "database MiB": (0.1, 1)}
_FAST_LOOKUP_MS = 256
_FAIR_SHARE = 0.5


class Soak:
    def __init__(self, cluster, options):
        self._rig, self._options, self._checker = cluster, options, Checker(cluster, options.slack)
        shared = {"seed": options.seed, "working_set_bytes": 10 * cluster.capacity_bytes, "new_documents_per_s": 1}
        self._paced = cluster.add_engines(options.clients, pause_s=options.pause, **shared)
        # Each has a node of its own to spoil, and the third node is the control.
        (self._greedy,) = cluster.add_engines(1, name="greedy", greedy=True, pause_s=8, **shared)
        (self._stuck,) = cluster.add_engines(1, name="stuck", first_node=1, threads=16, pause_s=0.5, **shared)
        self._series = defaultdict(list)
        self._periods = []

    def play(self):
        self._wedge()
        period = min(_SAMPLES, max(1, round(_SAMPLES * _PERIOD_S / 60 / self._options.minutes)))
        started, before = time.monotonic(), self._counts()
        for sample in range(1, _SAMPLES + 1):
            time.sleep(max(0, started + sample * self._options.minutes * 60 / _SAMPLES - time.monotonic()))
            self._checker.watch()
            self._checker.check_alive()
            self._measure()
            if sample % period == 0:
                now = self._counts()
                self._periods.append({engine: now[engine] - before[engine] for engine in self._paced})
                before = now
                verified = sum(counts["verified_chunks"] for counts in now.values())
                print(f"{time.monotonic() - started:5.0f} s: {verified:,} chunks verified", flush=True)
        complaints = [*self._growth(), *self._fairness(), *self._overload()]
        self._free()
        if complaints:
            raise Violation("; ".join(complaints))

    def _wedge(self):
        """Freeze the stuck client with all the holds that its threads can get."""
        self._stuck.freezes.append([time.monotonic(), float("inf")])
        if not self._stuck.ask("trap", 10):
            raise Violation("the stuck client never began a copy")
        time.sleep(2)
        self._stuck.process.freeze()

    def _free(self):
        """The stuck client's bytes must still be right, and then everything must come to rest."""
        self._stuck.process.thaw()
        self._stuck.ask("untrap")
        self._rig.remove(self._greedy)
        print(f"at rest after {self._checker.recover():.1f} s")
        self._checker.watch()

    def _counts(self):
        return {engine: engine.counts.copy() for engine in self._paced}

    def _measure(self):
        for process in (*self._rig.nodes, *self._rig.controllers, *(one.process for one in self._rig.engines)):
            seen = psutil.Process(process.pid)
            self._series[process.name, "RSS MiB"].append(seen.memory_info().rss / 2**20)
            self._series[process.name, "descriptors"].append(seen.num_fds())
            self._series[process.name, "threads"].append(seen.num_threads())
        self._series["etcd", "database MiB"].append((self._rig.etcd_data / "member/snap/db").stat().st_size / 2**20)

    def _growth(self):
        print(f"\n{'':28} middle third   last third")
        for (name, what), values in self._series.items():
            third = len(values) // 3
            middle, last = statistics.median(values[third:-third]), statistics.median(values[-third:])
            share, amount = _GROWTH[what]
            if not name.startswith("client") or name == self._paced[0].name:
                print(f"{name + ' ' + what:28} {middle:12.1f} {last:12.1f}")
            if last > middle * (1 + share) + amount:
                yield f"{name}'s {what} grew from {middle:.1f} to {last:.1f}"

    def _fairness(self):
        """In every period, clients beside the greedy and the stuck one get a fair share of what the others get."""
        for what in ("verified_chunks", "whole_stores"):
            rates = {
                node: [
                    statistics.mean(counts[what] for engine, counts in period.items() if engine.node is node)
                    for period in self._periods
                ]
                for node in self._rig.nodes
            }
            control = rates.pop(self._rig.nodes[-1])
            for (node, values), who in zip(rates.items(), ("greedy", "stuck"), strict=True):
                share = min(value / max(usual, 1) for value, usual in zip(values, control, strict=True))
                print(f"{what} beside the {who} client: at least {share:.0%} of the control's")
                if share < _FAIR_SHARE:
                    yield f"clients on {node.name} had {share:.0%} of the control's {what}"
        for engine in self._paced:
            if not all(
                period[engine]["verified_chunks"] and period[engine]["whole_stores"] for period in self._periods
            ):
                yield f"{engine.name} starved"

    def _overload(self):
        counts = sum((engine.counts for engine in self._paced), Counter())
        bounds = sorted((int(name.rpartition("_")[2]), n) for name, n in counts.items() if name.startswith("lookups_"))
        lookups = [bound_ms for bound_ms, count in bounds for _ in range(count)]
        median_ms, p99_ms = lookups[len(lookups) // 2], lookups[len(lookups) * 99 // 100]
        dropped = [status(node).dropped_stores for node in self._rig.nodes]
        print(f"{len(lookups):,} lookups: half under {median_ms} ms, and 99% under {p99_ms} ms")
        print(f"hit rate {counts['verified_chunks'] / counts['asked_chunks']:.0%}; dropped stores by node: {dropped}")
        if p99_ms > _FAST_LOOKUP_MS:
            yield f"1% of lookups took over {p99_ms // 2} ms"
        if not any(dropped):
            yield "no store was dropped, so nothing was overloaded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean seconds between requests")
    parser.add_argument("--slack", type=float, default=0.5, help="seconds added to each call's deadline")
    parser.add_argument("--logs", help="keep the logs in this directory")
    options = parser.parse_args()
    network.isolate()
    print(f"seed {options.seed}", flush=True)
    with rig.running(options.logs, host_bytes=HOST_BYTES, disk_bytes=DISK_BYTES) as cluster:
        try:
            Soak(cluster, options).play()
        except Violation as error:
            sys.exit(f"FAILED with --seed {options.seed}; the logs are in {cluster.directory}\nviolation: {error}")
    print("passed")


if __name__ == "__main__":
    main()
