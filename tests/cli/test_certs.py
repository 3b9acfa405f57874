from cryptography import x509

from support.cli import cli


def certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def test_a_renewal_keeps_the_ca_and_who_may_read_each_key(tmp_path):
    assert "new CA" in cli("certs", tmp_path, "--days", 1).text
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.key")} == {0o600}
    ca, first = certificate(tmp_path / "ca.crt"), certificate(tmp_path / "node/tls.crt")
    (tmp_path / "node/tls.key").chmod(0o640)

    assert "Renewed" in cli("certs", tmp_path).text
    second = certificate(tmp_path / "node/tls.crt")
    second.verify_directly_issued_by(ca)
    assert second.not_valid_after_utc > first.not_valid_after_utc and second.public_key() != first.public_key()
    assert (tmp_path / "node/tls.key").stat().st_mode & 0o777 == 0o640


def test_certificates_are_not_replaced_when_their_cas_key_is_gone(tmp_path):
    cli("certs", tmp_path)
    before = (tmp_path / "node/tls.crt").read_bytes()
    for lost in ("ca.key", "ca.crt"):
        (tmp_path / lost).unlink()
        assert "restore its ca.crt and ca.key" in cli("certs", tmp_path).error
    assert "restore" in cli("certs", tmp_path / "node").error
    assert (tmp_path / "node/tls.crt").read_bytes() == before


def test_a_renewal_includes_etcds_certificates(tmp_path):
    def names():
        extensions = certificate(tmp_path / "etcd/server/tls.crt").extensions
        return [str(name.value) for name in extensions.get_extension_for_class(x509.SubjectAlternativeName).value]

    cli("certs", tmp_path, "--days", 1, "--etcd-host", "etcd-0", "--etcd-host", "127.0.0.1")
    cli("certs", tmp_path)
    node = certificate(tmp_path / "node/tls.crt")
    for party in ("server", "client"):
        assert certificate(tmp_path / "etcd" / party / "tls.crt").not_valid_after_utc >= node.not_valid_after_utc
    assert names() == ["etcd-0", "127.0.0.1"]
    cli("certs", tmp_path, "--etcd-host", "etcd-1")
    assert names() == ["etcd-1"]


def test_a_bad_etcd_host_writes_nothing(tmp_path):
    assert "give no port" in cli("certs", tmp_path, "--etcd-host", "etcd:2379").error
    assert not list(tmp_path.iterdir())
