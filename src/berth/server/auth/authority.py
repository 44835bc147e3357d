"""The cluster's certificate authority. It signs for the server, nodes and routers, and chooses every name itself."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from berth.model.api.access import credential_hostname, node_hostname
from berth.model.data_folder import AUTHORITY_FILE, TLS_FOLDER
from berth.model.errors import BerthError, Invalid
from berth.net import certificates
from berth.net.trust import ROUTER_NAME, SERVER_NAME, pin_of_authority
from berth.system.files import replace_file

AUTHORITY_KEY_FILE = f"{TLS_FOLDER}/ca.pem"
LIFETIME = timedelta(days=30)
CLOCK_SKEW = timedelta(days=1)
_MAX_COMMON_NAME_CHARS = 64

# Every token pins the authority's certificate, so it must outlast them all. RFC 5280 spells "never" this way.
_ALWAYS = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Authority:
    def __init__(self, folder: Path) -> None:
        path = folder / AUTHORITY_KEY_FILE
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            certificates.save(path, key := certificates.new_key(), _self_signed(key))
        self._key, self._certificate = _read(path)
        self.certificate = _as_text(self._certificate)
        self.pin = pin_of_authority(self.certificate)
        if not (public := folder / AUTHORITY_FILE).exists() or public.read_bytes() != self.certificate.encode():
            replace_file(public, self.certificate.encode())

    def export(self) -> bytes:
        """The key and the certificate as their file holds them, for a backup."""
        return (
            self._key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            + self.certificate.encode()
        )

    def certify_server(self, key: ec.EllipticCurvePublicKey, hosts: Iterable[str]) -> str:
        """Berth's own clients check only `SERVER_NAME`. The hosts are for others, such as curl."""
        return self._sign(key, list(dict.fromkeys([SERVER_NAME, *hosts])), [ExtendedKeyUsageOID.SERVER_AUTH])

    def certify_route(self, key: ec.EllipticCurvePublicKey, host: str) -> str:
        """The caller has checked that the host is no server's. No Route can have a node's, or `SERVER_NAME`."""
        return self._sign(key, [host], [ExtendedKeyUsageOID.SERVER_AUTH])

    def certify_node(self, key: ec.EllipticCurvePublicKey, node: str, credential: str) -> str:
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return self._sign(key, [node_hostname(node), credential_hostname(credential)], uses)

    def certify_router(self, key: ec.EllipticCurvePublicKey, names: Iterable[str]) -> str:
        """For serving alone, so that no node takes it for a peer's."""
        return self._sign(key, [ROUTER_NAME, *names], [ExtendedKeyUsageOID.SERVER_AUTH])

    def _sign(self, key: ec.EllipticCurvePublicKey, hosts: list[str], uses: list[x509.ObjectIdentifier]) -> str:
        now = certificates.now()
        builder = (
            _builder(hosts[0][:_MAX_COMMON_NAME_CHARS], key, now - CLOCK_SKEW, now + LIFETIME)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, hosts)), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        return _as_text(builder.sign(self._key, hashes.SHA256()))


def read_public_key(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(pem.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise Invalid("publicKey is not a P-256 public key in PEM.")
    return key


def _read(path: Path) -> tuple[certificates.PrivateKey, x509.Certificate]:
    try:
        key = serialization.load_pem_private_key(both := path.read_bytes(), password=None)
        if isinstance(key, certificates.PrivateKey):
            return key, x509.load_pem_x509_certificate(both)
    except (ValueError, TypeError):
        pass
    raise BerthError(f"{path} is damaged. Put it back from a backup, or remove it and make every token again.")


def _self_signed(key: certificates.PrivateKey) -> str:
    name = "Berth authority"
    other_uses = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    usage = x509.KeyUsage(
        key_cert_sign=True, crl_sign=True, encipher_only=False, decipher_only=False, **dict.fromkeys(other_uses, False)
    )
    builder = (
        _builder(name, key.public_key(), *_ALWAYS)
        .issuer_name(_subject(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return _as_text(builder.sign(key, hashes.SHA256()))


def _builder(name: str, key: ec.EllipticCurvePublicKey, begins: datetime, ends: datetime) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(begins)
        .not_valid_after(ends)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _as_text(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()
