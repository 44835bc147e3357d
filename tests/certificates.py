"""Certificates such as users bring."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def self_signed(*hosts, days=90, key=None):
    """As the data of a Secret."""
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, serial = x509.Name.from_rfc4514_string("CN=A test"), x509.random_serial_number()
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial)
    builder = builder.not_valid_before(now - timedelta(days=9)).not_valid_after(now + timedelta(days=days))
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, hosts)), critical=False)
    pem = serialization.Encoding.PEM
    return {
        "tls.crt": builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        "tls.key": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    }
