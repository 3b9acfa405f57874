"""Which systems each section measures, and the comparisons and targets in its table."""

from typing import NamedTuple

from benchmarks.report import Figure

# By system, then by the measurement's name.
Results = dict[str, dict[str, float]]


class Baseline(NamedTuple):
    label: str
    system: str
    key: str = ""  # by default, the row's own
    target: float | None = None


class Row(NamedTuple):
    title: str
    key: str
    unit: str
    baselines: tuple[Baseline, ...]
    bound: float | None = None
    lower_is_better: bool = False

    def measured(self, results: Results) -> list[tuple[Baseline, float]]:
        known = [baseline for baseline in self.baselines if baseline.system in results]
        return [(baseline, results[baseline.system][baseline.key or self.key]) for baseline in known]

    def figures(self, results: Results) -> list[Figure]:
        value, lower = results["kvmesh"][self.key], self.lower_is_better
        figures = [
            Figure(self.title, value, self.unit, baseline.label, other, baseline.target, lower)
            for baseline, other in self.measured(results)
        ]
        if self.bound or not figures:
            figures.insert(0, Figure(self.title, value, self.unit, target=self.bound, lower_is_better=lower))
        return figures


def _lmcache(target: float | None = None, key: str = "") -> Baseline:
    return Baseline("LMCache", "LMCache", key, target)


def _mooncake(target: float | None = None, key: str = "") -> Baseline:
    return Baseline("Mooncake", "Mooncake", key, target)


def _copy(verb: str, model: str) -> Row:
    memcpy = Baseline("memcpy", "kvmesh", f"memcpy {model}", 0.8 if model == "8B" else None)
    return Row(f"{verb.title()}, {model}", f"{verb} {model}", "GB/s", (_lmcache(2), _mooncake(), memcpy))


def _lookup(tokens: int, target: float | None) -> Row:
    baselines = (_lmcache(target), _mooncake())
    return Row(f"Lookup, {tokens // 1024}k tokens", f"lookup {tokens}", "ms", baselines, lower_is_better=True)


def _disk(model: str) -> Row:
    limit = Baseline("direct read", "kvmesh", f"direct read {model}", 0.8)
    return Row(f"Disk to pages, {model}", f"disk {model}", "GB/s", (_lmcache(1.5), limit))


def _peer(model: str) -> list[Row]:
    over_ucx = (_lmcache(2.5), _mooncake(1, f"tcp {model}"))
    over_tcp = (_lmcache(key=f"ucx {model}"), _mooncake(1.5), Baseline("bare TCP", "kvmesh", f"loopback {model}"))
    return [
        Row(f"Peer to pages over UCX, {model}", f"ucx {model}", "GB/s", over_ucx),
        Row(f"Peer to pages over TCP, {model}", f"tcp {model}", "GB/s", over_tcp),
        Row(
            f"Peer to pages over TLS, {model}", f"tls {model}", "GB/s", (Baseline("no TLS", "kvmesh", f"tcp {model}"),)
        ),
    ]


def _cost(title: str, key: str, unit: str, bound: float) -> Row:
    return Row(title, key, unit, (_lmcache(),), bound, lower_is_better=True)


SECTIONS = {
    "memory": [_copy(verb, model) for model in ("8B", "135M") for verb in ("store", "retrieve")],
    "lookup": [
        _lookup(1024, None),
        _lookup(8192, 3),
        _lookup(131072, 6),
        Row("Lookups of 1k tokens", "lookups a second", "a second", (_lmcache(), _mooncake()), 10_000),
    ],
    "disk": [_disk("8B"), _disk("135M")],
    "peer": [*_peer("8B"), *_peer("135M")],
    "idle": [
        _cost("Start", "start", "s", 1),
        *(_cost(f"Idle CPU, {when}", f"cpu {when}", "% of a core", 1) for when in ("alone", "with a peer")),
        *(_cost(f"Idle memory, {when}", f"memory {when}", "MiB", 150) for when in ("alone", "with a peer")),
    ],
}


def systems_in(section: str) -> set[str]:
    return {"kvmesh"} | {baseline.system for row in SECTIONS[section] for baseline in row.baselines}
