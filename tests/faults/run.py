"""Injures a running cluster on a seeded schedule, and checks that it is never wrong and never stuck.

The schedule is a series of rounds. In each, faults overlap under load; then all heal, and the cluster must recover.
"""

import argparse
import random
import secrets
import sys
import threading
import time
from collections import Counter
from typing import NamedTuple

from faults import network, rig
from faults.checker import Checker
from faults.injuries import KINDS
from faults.plants import PLANTS
from faults.worker import Violation
from support.nodes import metric

HOST_BYTES, DISK_BYTES = 8 << 20, 24 << 20
_GAP_S = 0.4
_RESTART_S = 1.0
# Most faults are brief. Some outlast a transfer's deadline, and a few a lease and a node's membership too.
_LENGTHS_S = {(0.05, 1.0): 12, (1.0, 3.5): 6, (5.0, 6.5): 1.5, (10.0, 11.0): 0.4}


class Fault(NamedTuple):
    start_s: float
    length_s: float
    kind: str
    victim: object
    seed: int


def plan_round(rng, cluster, kinds, count):
    """Nobody is given two faults at once."""
    faults, now, busy_until = [], 0.0, Counter()
    while len(faults) < count:
        now += rng.expovariate(1 / _GAP_S)
        (kind,) = rng.choices(kinds, [KINDS[one][1] for one in kinds])
        (lengths,) = rng.choices(list(_LENGTHS_S), list(_LENGTHS_S.values()))
        if free := [one for group in KINDS[kind][2] for one in getattr(cluster, group) if busy_until[one] <= now]:
            faults.append(Fault(now, rng.uniform(*lengths), kind, rng.choice(free), rng.getrandbits(32)))
            busy_until[faults[-1].victim] = now + faults[-1].length_s + _RESTART_S
    return faults


class Run:
    def __init__(self, cluster, options):
        self.history, self.done, self.recoveries_s, self.received = [], Counter(), [], Counter()
        self._rig, self._options, self._checker = cluster, options, Checker(cluster, options.slack)
        self._turns = {party: threading.Lock() for party in (*cluster.servers, *cluster.engines)}
        self._errors, self._ended = [], threading.Event()

    @property
    def counts(self):
        return sum((engine.counts for engine in self._rig.engines), Counter())

    def play(self):
        options, rng, started = self._options, random.Random(self._options.seed), time.monotonic()
        self._recover()
        while (
            time.monotonic() - started < options.seconds
            or self.done.total() < options.faults
            or self.counts["verified_chunks"] < options.loads
        ):
            self._round(plan_round(rng, self._rig, options.kinds, options.round))
            self.recoveries_s.append(self._recover())
            print(
                f"{time.monotonic() - started:5.0f} s: {self.done.total()} faults, "
                f"{self.counts['verified_chunks']:,} chunks verified, recovered in {self.recoveries_s[-1]:.1f} s",
                flush=True,
            )
        exercised = {**self.received, **{tier: self.counts[f"{tier}_chunks"] for tier in ("host", "disk", "peer")}}
        if unused := [name for name, amount in exercised.items() if not amount]:
            raise Violation(f"the run proves too little: nothing came from {', '.join(unused)}")

    def _round(self, faults):
        threads = [threading.Thread(target=self._inflict, args=(fault,), daemon=True) for fault in faults]
        try:
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads) and not self._errors:
                self._checker.watch()
                time.sleep(0.2)
            if self._errors:
                raise self._errors[0]
        except BaseException:
            self._ended.set()
            for thread in threads:
                thread.join()
            raise

    def _inflict(self, fault):
        try:
            self._ended.wait(fault.start_s)
            with self._turns[fault.victim]:
                if self._ended.is_set():
                    return
                self._checker.check_alive(fault.victim)
                self._note(f"{fault.kind} {fault.victim.name} for {fault.length_s:.2f} s")
                with KINDS[fault.kind][0](self._rig, fault.victim, random.Random(fault.seed)):
                    self._ended.wait(fault.length_s)
                self._note(f"  healed {fault.victim.name}")
                self.done[fault.kind] += 1
        except Exception as error:
            self._errors.append(error)

    def _recover(self):
        self._note("waiting for recovery")
        took_s = self._checker.recover()
        self._note("recovered")
        for transport in set(rig.TRANSPORTS):
            name = "kvmesh_transfer_received_bytes_total"
            self.received[transport] += sum(metric(node, name, transport=transport) for node in self._rig.nodes)
        for engine in self._rig.engines:
            engine.ask("resume")
        return took_s

    def _note(self, text):
        self.history.append(f"{time.monotonic() - self._rig.started:8.2f} {time.strftime('%T', time.gmtime())} {text}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--seconds", type=float, default=60, help="start rounds for at least this long")
    parser.add_argument("--faults", type=int, default=0, help="and until this many faults have healed")
    parser.add_argument("--loads", type=int, default=0, help="and until this many chunk loads have been verified")
    parser.add_argument("--round", type=int, default=25, help="faults in a round")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--slack", type=float, default=0.5, help="seconds added to each call's deadline")
    parser.add_argument("--plant", choices=PLANTS, help="give the servers this bug")
    parser.add_argument("--logs", help="keep the logs in this directory")
    return parser.parse_args()


def main():
    options = parse_options()
    network.isolate()
    print(f"seed {options.seed}", flush=True)
    with rig.running(options.logs, host_bytes=HOST_BYTES, disk_bytes=DISK_BYTES, plant=options.plant) as cluster:
        working_set_bytes = cluster.capacity_bytes
        cluster.add_engines(
            options.clients, seed=options.seed, working_set_bytes=working_set_bytes, threads=2, pause_s=0.025
        )
        run = Run(cluster, options)
        try:
            run.play()
        except Exception as error:
            print(*run.history, f"FAILED with --seed {options.seed}; the logs are in {cluster.directory}", sep="\n")
            if isinstance(error, Violation):
                sys.exit(f"violation: {error}")
            raise
    counts = run.counts
    print(f"passed: {run.done.total()} faults ({', '.join(f'{n} {kind}' for kind, n in run.done.most_common())})")
    print(f"{counts['verified_chunks']:,} chunk loads verified; of whole hits,", end=" ")
    print(", ".join(f"{counts[f'{tier}_chunks']:,} from {tier}" for tier in ("host", "disk", "peer")))
    print(f"the slowest of {len(run.recoveries_s)} recoveries took {max(run.recoveries_s, default=0):.1f} s")


if __name__ == "__main__":
    main()
