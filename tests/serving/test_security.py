"""Who may call what, against a real node, controller and etcd under mutual TLS."""

import json
import shutil
import socket
import ssl
import stat
from types import SimpleNamespace

import grpc
import psutil
import pytest
from cryptography import x509

from kvmesh_api.addresses import split_address
from kvmesh_api.admin import Admin
from kvmesh_api.channels import Dialer, socket_channel
from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.sockets import companion_of
from kvmesh_api.tls import IDENTITIES
from kvmesh_api.v1 import admin_pb2, cache_pb2, controller_pb2, peer_pb2
from kvmesh_cli.authority import Authority
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster
from kvmesh_serving.server import READY
from kvmesh_serving.streams import ssl_context
from support.cli import COMMAND, cached_tokens, cli, engine, store
from support.waiting import until

SERVICES = {
    name: service
    for module in (admin_pb2, cache_pb2, controller_pb2, peer_pb2)
    for name, service in module.DESCRIPTOR.services_by_name.items()
}
RULES = {
    ("node", "CacheService"): {"socket"},
    ("node", "PeerService"): {"node"},
    ("node", "AdminService"): {"admin", "controller", "socket"},
    ("controller", "AdminService"): {"admin", "controller"},
    ("controller", "ControllerService"): {
        "Report": {"node"},
        "Locate": {"node", "admin"},
        "Route": {"gateway", "admin"},
    },
}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    pki, foreign = tmp_path_factory.mktemp("pki"), tmp_path_factory.mktemp("foreign")
    issue_all(pki, etcd_hosts=["127.0.0.1"])
    issue_all(foreign)
    Authority(pki).issue(pki / "nobody", ["localhost", "admin.kvmesh.example"], 1)
    with LocalCluster(tls=pki) as cluster:
        (etcd,) = cluster.etcd(tls=pki / "etcd/server")
        controller = cluster.controller("--etcd-tls", pki / "etcd/client", "--log-format", "json", etcd=[etcd])
        flags = ("--transport", "tcp", "--log-format", "json")
        node, other = (cluster.node(*flags, controllers=[controller], host_memory="16MiB") for _ in range(2))
        until(lambda: len(controller.admin().status().nodes) == 2)
        yield SimpleNamespace(pki=pki, foreign=foreign, etcd=etcd, controller=controller, node=node, other=other)


def dial(mesh, server, directory):
    """A channel that trusts the server, and shows it the certificate in `directory`, if any."""
    pair = [(directory / name).read_bytes() for name in ("tls.key", "tls.crt")] if directory else []
    credentials = grpc.ssl_channel_credentials((mesh.pki / "ca.crt").read_bytes(), *pair)
    options = [("grpc.default_authority", f"{server}.kvmesh"), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(getattr(mesh, server).address, credentials, options)


def outcomes(channel, service):
    """Each method's status for a request that cannot be parsed, and so changes nothing if it is let in."""
    found = {}
    with channel:
        for method in SERVICES[service].methods:
            call = channel.stream_stream(f"/kvmesh.v1.{service}/{method.name}")(iter([b"\xff"]), timeout=20)
            found[method.name] = call.code()
    return found


@pytest.mark.parametrize(("server", "service"), RULES)
def test_each_role_may_make_only_its_own_calls(mesh, server, service):
    channels = {role: dial(mesh, server, mesh.pki / role) for role in (*IDENTITIES, "nobody")}
    if server == "node":
        channels["socket"] = socket_channel(mesh.node.socket)
    rule = RULES[server, service]
    for caller, channel in channels.items():
        for method, code in outcomes(channel, service).items():
            allowed = caller in (rule[method] if isinstance(rule, dict) else rule)
            assert code.name == ("INVALID_ARGUMENT" if allowed else "PERMISSION_DENIED"), (caller, method)


@pytest.mark.parametrize(("server", "service"), RULES)
def test_nothing_answers_plaintext_no_certificate_or_another_cas(mesh, server, service):
    plaintext = grpc.insecure_channel(getattr(mesh, server).address, [("grpc.enable_http_proxy", 0)])
    foreign = [dial(mesh, server, mesh.foreign / role) for role in IDENTITIES]
    for channel in (plaintext, dial(mesh, server, None), *foreign):
        assert set(outcomes(channel, service).values()) == {grpc.StatusCode.UNAVAILABLE}


def test_a_caller_checks_the_servers_role_and_ca(mesh):
    assert Admin(address=mesh.node.address, tls=mesh.pki / "admin").status().nodes
    for impostor in (
        Admin(controller=mesh.node.address, tls=mesh.pki / "admin"),
        Admin(address=mesh.node.address, tls=mesh.foreign / "admin"),
    ):
        with pytest.raises(Unavailable, match="--tls"):
            impostor.status()
    outcome = cli("status", "--controller", mesh.controller.address, "--tls", mesh.pki / "gateway")
    assert "not open to the gateway role; it needs the admin role" in outcome.error


def served_certificate(address, tls):
    with socket.create_connection(split_address(address), 20) as raw:
        context = ssl_context(tls, server=False)
        context.set_alpn_protocols(["h2"])
        with context.wrap_socket(raw) as connection:
            return x509.load_der_x509_certificate(connection.getpeercert(True))


def test_etcd_admits_no_certificate_of_the_clusters(mesh):
    def health(directory):
        context = ssl.create_default_context(cafile=mesh.pki / "etcd/ca.crt")
        context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
        raw = socket.create_connection(split_address(mesh.etcd.address), 20)
        with context.wrap_socket(raw, server_hostname="127.0.0.1") as connection:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return connection.recv(100)

    assert b"200 OK" in health(mesh.pki / "etcd/client")
    with pytest.raises(OSError):
        health(mesh.pki / "node")


def test_renewed_files_are_used_without_a_restart(mesh):
    for role in ("node", "controller"):
        address, key = getattr(mesh, role).address, mesh.pki / role / "tls.key"
        before = served_certificate(address, mesh.pki / "admin")
        key.write_bytes(key.read_bytes()[:100])
        assert served_certificate(address, mesh.pki / "admin") == before
        issue_all(mesh.pki)
        renewed = x509.load_pem_x509_certificate((mesh.pki / role / "tls.crt").read_bytes())
        assert served_certificate(address, mesh.pki / "admin") == renewed != before

    with engine(mesh.node) as first, engine(mesh.other) as second:
        store(first, salt="a secret salt")
        until(lambda: cached_tokens(second, salt="a secret salt") == 768)
        with second.lookup(range(1000, 1800), salt="a secret salt") as hit:
            assert second.retrieve(hit, range(50)).result() == 768
    for server in (mesh.node, mesh.controller):
        messages = [json.loads(line)["message"] for line in server.output().splitlines()]
        assert any("renewed certificate" in message for message in messages) and "secret" not in server.output()


@pytest.mark.parametrize(
    ("flaw", "message"), [("expired", "expired on"), ("foreign", "not signed"), ("roleless", "no role")]
)
def test_doctor_says_what_is_wrong_with_a_refused_certificate(mesh, tmp_path, flaw, message):
    if flaw == "foreign":
        shutil.copytree(mesh.foreign / "admin", tmp_path, dirs_exist_ok=True)
        shutil.copy(mesh.pki / "ca.crt", tmp_path)
    else:
        names, days = (["admin.kvmesh"], -0.01) if flaw == "expired" else (["localhost"], 90)
        Authority(mesh.pki).issue(tmp_path, names, days)
    outcome = cli("doctor", "--controller", mesh.controller.address, "--tls", tmp_path)
    assert message in outcome.out and "certificates, controller" in outcome.error


def test_a_node_with_no_flags_opens_only_private_sockets():
    with LocalCluster() as cluster:
        path = cluster.directory / "own" / "node.sock"
        variables = {"KVMESH_SOCKET": str(path), "KVMESH_HOST_MEMORY": "16MiB"}
        node = cluster.run("bare", [*COMMAND, "node"], READY, env=variables)
        assert not psutil.Process(node.pid).net_connections("inet")
        assert [stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (path, companion_of(path))] == [0, 0]
        assert Admin(path).status().nodes[0].transport == "none"


@pytest.mark.parametrize("role", ["node", "controller"])
def test_a_server_refuses_plaintext_off_loopback(role):
    # An address for documentation: even a server that did try could not bind it.
    with LocalCluster() as cluster, pytest.raises(Unavailable, match="needs mutual TLS"):
        getattr(cluster, role)("--listen", "192.0.2.1:7400")


def test_no_caller_dials_plaintext_off_loopback():
    # Neither connects before its first call.
    with pytest.raises(InvalidRequest, match="mutual TLS"):
        Dialer(["127.0.0.1:1", "etcd.invalid:2379"], None, None)
    with pytest.raises(InvalidRequest, match="mutual TLS"):
        Admin(controller="controller.invalid:7500")
