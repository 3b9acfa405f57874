"""Runs the checks, and prints each as it ends."""

from collections.abc import Iterator
from pathlib import Path

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.errors import Error
from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_cli.connection import admin_command
from kvmesh_cli.doctor import machine
from kvmesh_cli.doctor.cluster import check_status
from kvmesh_cli.doctor.finding import Finding
from kvmesh_cli.doctor.round_trip import check_as_an_engine, check_ring
from kvmesh_cli.flags import Json
from kvmesh_cli.output import count, print_json, say
from kvmesh_serving.logs import printable

_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


@admin_command
def doctor(admin: Admin, as_json: Json = False) -> None:
    """Check a node or a cluster, and say how to fix what fails.

    Run it as an engine's user, with its mounts, to see what that engine sees.
    """
    findings = []
    for finding in _examine(admin):
        findings.append(finding)
        if not as_json:
            _print(finding)
    failures = [finding for finding in findings if finding.result == "fail"]
    if as_json:
        print_json({"ok": not failures, "findings": [finding._asdict() for finding in findings]})
    if failures:
        names = ", ".join(dict.fromkeys(finding.check for finding in failures))
        raise Error(f"{count(len(failures), 'check')} failed: {names}")


def _examine(admin: Admin) -> Iterator[Finding]:
    yield from machine.check_certificates(admin.tls)
    if admin.socket:
        yield from _examine_machine(admin, admin.socket)
        return
    try:
        status = admin.status()
    except Error as error:
        yield Finding(admin.party, "fail", str(error), "check that it runs there, and give --tls the admin directory")
        return
    yield from check_status(status)
    yield from check_ring(admin, [node for node in status.nodes if not node.error])


def _examine_machine(admin: Admin, socket: Path) -> Iterator[Finding]:
    yield (sockets := machine.check_sockets(socket))
    yield machine.check_ucx()
    try:
        status = admin.status()
    except Error as error:
        yield machine.check_memlock(0)
        if sockets.result == "ok":
            yield Finding("node", "fail", str(error), "it is frozen or overloaded: read its log, and restart it")
        return
    tiers = (tier for node in status.nodes for tier in node.tiers)
    yield machine.check_memlock(sum(tier.capacity_bytes for tier in tiers if tier.tier == HOST))
    yield from check_status(status)
    yield check_as_an_engine(admin, socket)


def _print(finding: Finding) -> None:
    result = typer.style(f"{finding.result:<4}", fg=_COLORS[finding.result])
    typer.echo(f"{result}  {finding.check:<12}  {printable(finding.detail)}")
    if finding.fix:
        say(f"{'':<18}  fix: {finding.fix}")
