"""The invariants that the runner can see from outside. Those about bytes are checked in the clients."""

import secrets
import time
from collections import Counter

import grpc

from faults import workload
from faults.injuries import process_of
from faults.worker import Violation
from kvmesh_api.channels import network_channel
from kvmesh_api.errors import Unavailable
from kvmesh_api.hashes import hash_tokens
from kvmesh_api.keys import namespace_digests
from kvmesh_api.limits import PROTOCOL
from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_api.v1.peer_pb2 import LeaseRequest, ReleaseRequest
from kvmesh_api.v1.peer_pb2_grpc import PeerServiceStub

RECOVERY_S = 10.0
_SAMPLED_DOCUMENTS = 8


class Checker:
    """`slack_s` is added to each call's deadline, for the time that a busy machine takes to run a thread."""

    def __init__(self, rig, slack_s):
        self._rig, self._slack_s = rig, slack_s
        self._log_bytes = Counter()

    def watch(self):
        """Raise on anything that has been reported or logged so far."""
        for engine in self._rig.engines:
            for event in engine.events():
                self._judge(engine, event)
        for process in self._rig.cluster.processes:
            with process.log.open("rb") as log:
                log.seek(self._log_bytes[process])
                if b"Traceback" in log.read():
                    raise Violation(f"{process.name} logged a traceback")
                self._log_bytes[process] = log.tell()

    def check_alive(self, *parties):
        """By default, everybody."""
        for process in map(process_of, parties or self._rig.cluster.processes):
            if process.returncode is not None:
                raise Violation(f"{process.name} died unasked ({process.returncode}): {process.last_words()}")

    def recover(self):
        """Call this as the last fault heals. Leaves the clients paused, and returns how long recovery took."""
        healed = time.monotonic()
        self.check_alive()
        for engine in self._rig.engines:
            engine.ask("pause")
        for check in (self._hits_resume, self.at_rest, self._placement_is_true, self.at_rest):
            while complaint := self._attempt(check):
                if time.monotonic() - healed > RECOVERY_S:
                    raise Violation(f"{RECOVERY_S:.0f} s after healing, {complaint}")
                time.sleep(0.1)
        return time.monotonic() - healed

    def at_rest(self):
        for node in self._rig.nodes:
            status = _status(node)
            host = next(tier for tier in status.tiers if tier.tier == HOST)
            states = host.free_bytes, host.cached_bytes, host.writing_bytes, host.doomed_bytes, host.quarantined_bytes
            if sum(states) != host.capacity_bytes:
                raise Violation(f"{node.name}'s bytes do not add up to its capacity: {host}")
            if status.leases or status.holds or any(states[2:]):
                return f"{node.name} has {status.leases} leases, {status.holds} holds and busy bytes {states[2:]}"
            if (ours := sum(engine.node is node for engine in self._rig.engines)) != status.clients:
                return f"{node.name} counts {status.clients} clients, not {ours}"
        return None

    def _attempt(self, check):
        self.watch()
        self.check_alive()
        try:
            return check()
        except (Unavailable, grpc.RpcError) as error:
            return f"a server does not answer: {error}"

    def _hits_resume(self):
        """Every client loads something that has just been stored beside each other node."""
        engines = self._rig.engines
        stored = {}
        for reader in engines:
            for node in self._rig.nodes:
                if node is not reader.node:
                    writer, seed = next(one for one in engines if one.node is node), secrets.randbits(60)
                    if not writer.ask("store", seed):
                        return f"{writer.name} cannot store"
                    stored[seed] = writer, reader
        time.sleep(0.1)
        for seed, (writer, reader) in stored.items():
            if not reader.ask("load", seed):
                return f"{reader.name} on {reader.node.name} misses what was stored on {writer.node.name}"
        return None

    def _placement_is_true(self):
        """Each controller says of some popular documents exactly what each node says."""
        first = int(time.monotonic() - self._rig.started)
        prompts = [workload.document(first + number) for number in range(_SAMPLED_DOCUMENTS)]
        truth = {node.name: self._contents(node, prompts) for node in self._rig.nodes}
        for controller in self._rig.controllers:
            with controller.admin(3) as admin:
                for number, (model, tokens, salt) in enumerate(prompts):
                    said = {one.node: one.tiers for one in admin.locate(model.name, tokens, salt=salt).holdings}
                    known = {name: rows[number] for name, rows in truth.items() if any(rows[number])}
                    if said != known:
                        return f"{controller.name} has the placement {said}, but the nodes have {known}"
        return None

    def _contents(self, node, prompts):
        models, rows = {one.model.name: one.model for one in _status(node).models}, []
        with network_channel(node.address, self._rig.tls / "node", "node") as channel:
            stub = PeerServiceStub(channel)
            for model, tokens, salt in prompts:
                request = LeaseRequest(protocol=PROTOCOL, node="checker", lease=secrets.token_bytes(16))
                request.namespaces.extend(namespace_digests(models[model.name]))
                request.hashes = hash_tokens(tokens, model.chunk_tokens, salt=salt).hashes
                rows.append(stub.Lease(request, timeout=3).stock[0].tiers)
                stub.Release(ReleaseRequest(lease=request.lease), timeout=3)
        return rows

    def _judge(self, engine, event):
        if "violation" in event:
            raise Violation(f"{engine.name}: {event['violation']}")
        if "slow" in event:
            started, ended = event["started"], event["ended"]
            frozen_s = sum(max(0, min(ended, end) - max(started, start)) for start, end in engine.freezes)
            if ended - started - frozen_s > event["deadline_s"] + self._slack_s:
                took = f"{ended - started - frozen_s:.2f} s, from {started - self._rig.started:.2f}"
                raise Violation(f"{engine.name} missed a deadline: {event['slow']} took {took}")
        engine.counts.update(event.get("counts", {}))


def _status(node):
    with node.admin(3) as admin:
        return admin.status().nodes[0]
