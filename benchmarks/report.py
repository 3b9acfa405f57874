"""Tables of figures, each beside its baseline and its target."""

import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

OUTPUT = Path("build/benchmarks")
MANUAL = Path("docs/benchmarks.md")


@dataclass(frozen=True)
class Figure:
    """`target` is the least ratio to the baseline (above 1 is always better), or with no baseline bounds `value`."""

    name: str
    value: float
    unit: str
    baseline_name: str = ""
    baseline: float | None = None
    target: float | None = None
    lower_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        if self.baseline is None:
            return None
        return self.baseline / self.value if self.lower_is_better else self.value / self.baseline

    def cells(self) -> list[str]:
        baseline = "" if self.baseline is None else f"{self.baseline_name}: {number(self.baseline)}"
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        return [self.name, f"{number(self.value)} {self.unit}".strip(), baseline, ratio, self._verdict()]

    def _verdict(self) -> str:
        if self.target is None:
            return ""
        if self.ratio is not None:
            met, goal = self.ratio >= self.target, f"{self.target:g}x"
        elif self.lower_is_better:
            met, goal = self.value <= self.target, f"under {self.target:,g}"
        else:
            met, goal = self.value >= self.target, f"{self.target:,g}"
        return f"{goal}, {'met' if met else 'MISSED'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    lines = [header, *rows]
    widths = [max(len(cell) for cell in column) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{len(os.sched_getaffinity(0))} cores of {model}, Python {platform.python_version()}"


def publish(name: str, figures: Iterable[Figure], hardware: str = "") -> str:
    """Print the table, write it to build/benchmarks/<name>.md, and return it."""
    body = table(["", "kvmesh", "Baseline", "Ratio", "Target"], (figure.cells() for figure in figures))
    text = f"## {name}\n\n{hardware or machine()}\n\n{body}\n"
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / f"{name}.md").write_text(text)
    print(text, flush=True)
    return body


def record(name: str, tables: Iterable[str]) -> None:
    """Put a whole run's tables in the manual, in place of the last run's."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = MANUAL.read_text().split(start)
    MANUAL.write_text("\n\n".join([before + start, f"Measured on {machine()}.", *tables, end + rest.split(end)[1]]))
