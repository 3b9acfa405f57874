"""Runs the sections that are named, or all of them. A whole run also updates the manual's tables and chart."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.compare import chart, drivers
from benchmarks.compare.sections import SECTIONS, Results, systems_in
from benchmarks.report import machine, publish, record

CHART = Path("docs/speed.svg")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--alone", action="store_true", help="leave out LMCache and Mooncake")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    results: Results = {}
    tables = []
    for section in arguments.sections or SECTIONS:
        for system in drivers.SYSTEMS[:1] if arguments.alone else drivers.SYSTEMS:
            if system in systems_in(section):
                print(f"measuring {section}: {system}", file=sys.stderr, flush=True)
                results.setdefault(system, {}).update(drivers.measure(system, section))
        tables.append(publish(section, [figure for row in SECTIONS[section] for figure in row.figures(results)]))
    if not (arguments.sections or arguments.alone):
        record("compare", tables)
        CHART.write_text(chart.draw(results, machine()))


if __name__ == "__main__":
    main()
