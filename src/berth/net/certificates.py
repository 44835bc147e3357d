"""What server and agent both do with their own certificate: make its key, save the two, and see when to renew it."""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from berth.system.files import replace_file

CHECK_PERIOD_S = 60.0
RENEW_AFTER = 1 / 3
"""The share of its life at which a certificate is renewed. The rest is how long the server may be out of reach."""

PrivateKey = ec.EllipticCurvePrivateKey


def now() -> datetime:
    return datetime.now(UTC)


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def public_pem(key: PrivateKey) -> str:
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def as_pem(key: PrivateKey, certificate: str) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate.encode()


def save(path: Path, key: PrivateKey, certificate: str) -> None:
    """In one file, so that no crash leaves a key beside another key's certificate."""
    replace_file(path, as_pem(key, certificate), durable=True)


def needs_renewal(path: Path) -> bool:
    """Also if it is missing, damaged, or from a time that the clock has since been set back from."""
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        return True
    begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return not begins <= now() < begins + (ends - begins) * RENEW_AFTER
