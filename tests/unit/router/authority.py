"""A certificate authority for the nodes of one test."""

import ssl
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from berth.model.api.access import node_hostname


class Authority:
    def __init__(self, folder):
        self._file = folder / "node.pem"
        self._key = Ed25519PrivateKey.generate()
        self.root = self._sign("root", self._key, x509.BasicConstraints(ca=True, path_length=0)).decode()

    def node(self, name, trusting=None):
        key = Ed25519PrivateKey.generate()
        certificate = self._sign(name, key, x509.SubjectAlternativeName([x509.DNSName(node_hostname(name))]))
        self._file.write_bytes(certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in (server, client):
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=(trusting or self).root)
            context.load_cert_chain(self._file)
        revoked = set()
        return SimpleNamespace(server=server, client=client, revoked=revoked, is_revoked=revoked.intersection)

    def _sign(self, subject, key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("root", subject))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return builder.add_extension(extension, critical=True).sign(self._key, None).public_bytes(Encoding.PEM)
