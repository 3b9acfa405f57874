"""A certificate authority that lives in a directory."""

import ipaddress
import os
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.tls import CA_FILE, CERTIFICATE_FILE, KEY_FILE

_CA_KEY_FILE = "ca.key"
_CA_DAYS = 3650
_CLOCK_SKEW = timedelta(hours=1)


class Authority:
    """Opens the CA in `directory`, or makes one there. An existing CA is never replaced."""

    def __init__(self, directory: Path) -> None:
        if not any(directory.glob("ca.*")) and not any(directory.glob(f"*/{CA_FILE}")):
            _create(directory)
        try:
            self._trusted = (directory / CA_FILE).read_bytes()
            self._certificate = x509.load_pem_x509_certificate(self._trusted)
            key = serialization.load_pem_private_key((directory / _CA_KEY_FILE).read_bytes(), None)
            if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
                raise ValueError("ca.key is neither an EC nor an RSA key")
            if key.public_key() != self._certificate.public_key():
                raise ValueError("ca.key does not belong to the first certificate in ca.crt")
            if self._certificate.not_valid_after_utc < datetime.now(UTC):
                raise ValueError("it has expired")
        except (OSError, ValueError, TypeError) as error:
            raise InvalidRequest(
                f"the CA in {str(directory)!r} cannot sign ({error}); "
                "restore its ca.crt and ca.key, or give an empty directory to start a new CA"
            ) from None
        self._key = key

    def issue(self, directory: Path, names: Iterable[str], days: int) -> datetime:
        """Write a new key and a certificate for these names or IP addresses. Returns when it expires."""
        key = ec.generate_private_key(ec.SECP256R1())
        expiry = min(datetime.now(UTC) + timedelta(days), self._certificate.not_valid_after_utc)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        certificate = (
            _draft(f"kvmesh {directory.name}", key, expiry, is_ca=False)
            .issuer_name(self._certificate.subject)
            .add_extension(issuer, critical=False)
            .add_extension(uses, critical=False)
            .add_extension(x509.SubjectAlternativeName([_general_name(name) for name in names]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        _write(directory / CA_FILE, self._trusted)
        _write_pair(directory / CERTIFICATE_FILE, certificate, directory / KEY_FILE, key)
        return certificate.not_valid_after_utc


def names_of(certificate: x509.Certificate) -> list[str]:
    """The DNS names and IP addresses that a certificate is for."""
    values = (extension.value for extension in certificate.extensions)
    names = (name for value in values if isinstance(value, x509.SubjectAlternativeName) for name in value)
    return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


def _create(directory: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    # A name of its own, so that two of our CAs can be trusted side by side.
    name = f"kvmesh CA {os.urandom(4).hex()}"
    draft = _draft(name, key, datetime.now(UTC) + timedelta(_CA_DAYS), is_ca=True).issuer_name(_subject(name))
    _write_pair(directory / CA_FILE, draft.sign(key, hashes.SHA256()), directory / _CA_KEY_FILE, key)


def _draft(name: str, key: ec.EllipticCurvePrivateKey, expiry: datetime, *, is_ca: bool) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _CLOCK_SKEW)
        .not_valid_after(expiry)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _write_pair(path: Path, certificate: x509.Certificate, key_path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    pem = serialization.Encoding.PEM
    _write(key_path, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    _write(path, certificate.public_bytes(pem))


def _write(path: Path, data: bytes) -> None:
    """Replace a file in one step. A new one is private; a renewed one stays readable by whoever could read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(data)
        if path.exists():
            before = path.stat()
            os.fchown(file.fileno(), before.st_uid, before.st_gid)
            os.fchmod(file.fileno(), before.st_mode)
    os.replace(file.name, path)
