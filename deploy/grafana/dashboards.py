"""Builds the chart's Grafana dashboards. `make dashboards` runs this."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    VariableRefresh,
)

OUTPUT = Path(__file__).parents[1] / "helm/kvmesh/dashboards"
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | timeseries.Panel
Rows = Mapping[str, Sequence[Panel]]


class Queries:
    """PromQL over the series that some label matchers pick. Names go without their `kvmesh_`."""

    def __init__(self, matchers: str) -> None:
        self.matchers = matchers

    def series(self, name: str, where: str = "") -> str:
        return f"kvmesh_{name}{{{self.matchers}{where and ', '}{where}}}"

    def sum(self, name: str, by: str = "", where: str = "") -> str:
        return f"{_sum_by(by)}({self.series(name, where)})"

    def rate(self, name: str, by: str = "") -> str:
        return f"{_sum_by(by)}(rate({self.series(name)}[$__rate_interval]))"

    def p99(self, name: str, by: str = "") -> str:
        return f"histogram_quantile(0.99, {self.rate(f'{name}_bucket', f'le, {by}' if by else 'le')})"

    def hit_rate(self, by: str = "") -> str:
        return f"{self.rate('hit_tokens_total', by)} / {self.rate('asked_tokens_total', by)}"

    def fullness(self, by: str, where: str = "") -> str:
        free = self.sum("tier_bytes", by, f'state="free"{where and ", "}{where}')
        return f"1 - {free} / {self.sum('tier_capacity_bytes', by, where)}"


def _sum_by(labels: str) -> str:
    return f"sum by ({labels}) " if labels else "sum"


def number(title: str, unit: str, query: str) -> Panel:
    panel = stat.Panel().title(title).unit(unit).datasource(SOURCE).color_mode(BigValueColorMode.NONE)
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    return panel.span(4).height(4).reduce_options(last).with_target(prometheus.Dataquery().expr(query).ref_id("A"))


def graph(title: str, unit: str, queries_by_legend: Mapping[str, str], hint: str = "") -> Panel:
    panel = timeseries.Panel().title(title).description(hint).unit(unit).datasource(SOURCE).span(8).height(8).min(0)
    for letter, (legend, query) in zip("ABCDEF", queries_by_legend.items(), strict=False):
        panel.with_target(prometheus.Dataquery().expr(query).legend_format(legend).ref_id(letter))
    return panel.legend(common.VizLegendOptions().show_legend(True)).fill_opacity(10)


def cache_rows(q: Queries) -> Rows:
    """What reads the same for one node and for all."""
    asked = q.rate("asked_tokens_total")
    return {
        "Now": [
            number("Hit rate", "percentunit", q.hit_rate()),
            number("Tokens hit", "cps", q.rate("hit_tokens_total")),
            number("Cached", "bytes", q.sum("tier_bytes", where='state="cached"')),
            number("Engines attached", "none", q.sum("engines")),
            number("Nodes", "none", q.sum("node_info")),
            number("Lookup time, p99", "s", q.p99("lookup_seconds")),
        ],
        "Hits": [
            graph(
                "Hit rate",
                "percentunit",
                {"actual": q.hit_rate(), "with unlimited memory": f"avg({q.series('unlimited_hit_ratio')})"},
                "More memory or disk can close the gap between these, and no more.",
            ),
            graph("Tokens", "cps", {"asked": asked, "hit in {{tier}}": q.rate("hit_tokens_total", "tier")}),
            graph("Misses by reason", "ops", {"{{reason}}": q.rate("misses_total", "reason")}),
        ],
        "Transfers": [
            graph("Throughput", "Bps", {"{{path}}": q.rate("moved_bytes_total", "path")}),
            graph("Time, p99", "s", {"lookup": q.p99("lookup_seconds"), "{{path}}": q.p99("move_seconds", "path")}),
            graph(
                "Cut short",
                "ops",
                {"stores": q.rate("dropped_stores_total"), "retrieves": q.rate("failed_retrieves_total")},
                "The engine computes what a retrieve does not bring.",
            ),
        ],
        "Tiers": [
            graph("In use", "percentunit", {"{{tier}}": q.fullness("tier")}),
            graph("Evictions", "ops", {"{{tier}}": q.rate("evictions_total", "tier")}),
            graph(
                "Leases and holds",
                "none",
                {"leases": q.sum("leases"), "holds": q.sum("holds")},
                "Both return to zero at rest.",
            ),
        ],
        "Disk": [
            graph("Disk throughput", "Bps", {"{{direction}}": q.rate("disk_bytes_total", "direction")}),
            graph("Writes skipped", "ops", {"{{reason}}": q.rate("disk_skipped_writes_total", "reason")}),
            graph("Disk faults", "ops", {"{{kind}}": q.rate("disk_errors_total", "kind")}),
        ],
        "Peers": [
            graph("Received", "Bps", {"{{transport}}": q.rate("transfer_received_bytes_total", "transport")}),
            graph("Peer health", "none", {"{{health}}": q.sum("peers", "health")}),
            graph(
                "Peer faults",
                "ops",
                {"calls": q.rate("peer_failures_total"), "checksums": q.rate("transfer_corrupt_chunks_total")},
            ),
        ],
    }


def cluster_rows(q: Queries) -> Rows:
    answers = {"locate": q.p99("controller_locate_seconds"), "route": q.p99("controller_route_seconds")}
    return {
        **cache_rows(q),
        "Nodes": [
            graph("Hit rate by node", "percentunit", {"{{instance}}": q.hit_rate("instance")}),
            graph("Host memory by node", "percentunit", {"{{instance}}": q.fullness("instance", 'tier="host"')}),
            graph("Versions", "none", {"{{version}} over {{transport}}": q.sum("node_info", "version, transport")}),
        ],
        "Controllers": [
            graph("Lag behind etcd", "s", {"{{instance}}": q.series("controller_lag_seconds")}),
            graph("Placements", "short", {"{{instance}}": q.series("controller_placements")}),
            graph("Time to answer, p99", "s", answers),
        ],
        "Gateway": [
            graph("Requests", "reqps", {"{{status}}": q.rate("gateway_requests_total", "status")}),
            graph("Routes", "ops", {"by {{by}}": q.rate("gateway_routes_total", "by")}),
            graph("Added time, p99", "s", {"{{step}}": q.p99("gateway_step_seconds", "step")}),
        ],
    }


def node_rows(q: Queries) -> Rows:
    host = {"{{state}}": q.sum("tier_bytes", "state", 'tier="host"'), "pinned": q.sum("pinned_bytes")}
    return {
        **cache_rows(q),
        "This machine": [
            graph("Host memory by state", "bytes", host),
            graph("Engines' requests", "none", {"running": q.sum("engine_requests")}),
            graph("CPU", "percentunit", {"node": f"rate(process_cpu_seconds_total{{{q.matchers}}}[$__rate_interval])"}),
        ],
    }


def build(name: str, rows: Rows, variables: Mapping[str, str]) -> str:
    board = dashboard.Dashboard(f"kvmesh {name}").uid(f"kvmesh-{name}").tags(["kvmesh"])
    board.time("now-1h", "now").refresh("30s").tooltip(DashboardCursorSync.CROSSHAIR)
    board.link(dashboard.DashboardLink("kvmesh").type(DashboardLinkType.DASHBOARDS).tags(["kvmesh"]).keep_time(True))
    board.with_variable(dashboard.DatasourceVariable("datasource").id("datasource").type("prometheus"))
    for label, series in variables.items():
        variable = dashboard.QueryVariable(label).id(label).query(f"label_values({series}, {label})")
        board.with_variable(variable.datasource(SOURCE).refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    model = json.loads(JSONEncoder().encode(board.build()))
    for panel_id, built in enumerate(model["panels"], 1):
        built["id"] = panel_id
    return json.dumps(model, indent=1, sort_keys=True) + "\n"


def main(directory: Path) -> None:
    cluster, node = Queries('job="$job"'), Queries('job="$job", instance="$instance"')
    jobs = {"job": "kvmesh_node_info"}
    instances = {**jobs, "instance": cluster.series("node_info")}
    (directory / "kvmesh-cluster.json").write_text(build("cluster", cluster_rows(cluster), jobs))
    (directory / "kvmesh-node.json").write_text(build("node", node_rows(node), instances))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else OUTPUT)
