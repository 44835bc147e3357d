"""A certificate with its key, checked to be one that a router can show for a host."""

import os
import ssl
from collections.abc import Mapping
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from berth.model.api.status import show_moment
from berth.model.errors import Invalid
from berth.model.link.sites import wildcard_over
from berth.net import certificates
from berth.validation.wording import excerpt

CHAIN, KEY = "tls.crt", "tls.key"
MAX_PEM_CHARS = 16 * 1024
MAX_RSA_BITS = 4096
"""Every handshake costs a router a signature, and all tenants share its time."""

_UNREADABLE = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


class Pair(NamedTuple):
    chain: str
    key: str
    begins_at: float
    expires_at: float


def pair_of(chain: str, key: PrivateKeyTypes) -> Pair:
    """Only the certificates are kept of `chain`, which is stored unsealed."""
    found = x509.load_pem_x509_certificates(chain.encode())
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Pair(
        b"".join(each.public_bytes(encoding) for each in found).decode(),
        key.private_bytes(encoding, form, serialization.NoEncryption()).decode(),
        found[0].not_valid_before_utc.timestamp(),
        found[0].not_valid_after_utc.timestamp(),
    )


def from_secret(data: Mapping[str, str], host: str) -> Pair:
    """Raises `Invalid` with the rest of a sentence that begins with the Secret's name."""
    for name in (CHAIN, KEY):
        if name not in data:
            raise Invalid(f'has no key "{name}".')
        if len(data[name]) > MAX_PEM_CHARS:
            raise Invalid(f'has over {MAX_PEM_CHARS // 1024} KiB in "{name}".')
    try:
        leaf = x509.load_pem_x509_certificates(data[CHAIN].encode())[0]
        public_key, names = leaf.public_key(), _names_in(leaf)
    except _UNREADABLE:
        raise Invalid(f'has no certificate in PEM in "{CHAIN}".') from None
    if isinstance(public_key, rsa.RSAPublicKey) and public_key.key_size > MAX_RSA_BITS:
        raise Invalid(f"has an RSA key of over {MAX_RSA_BITS} bits.")
    if not {host, wildcard_over(host)} & set(names):
        raise Invalid(f"has a certificate for {excerpt(', '.join(names)) or 'no DNS name'}, and not for {host}.")
    try:
        # OpenSSL reads the key again below, and only its public half is used here.
        key = serialization.load_pem_private_key(data[KEY].encode(), None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise Invalid(f'has no unencrypted key in PEM in "{KEY}".') from None
    if key.public_key() != public_key:
        raise Invalid(f'has a "{KEY}" that is not the key of the first certificate in "{CHAIN}".')
    return _usable(pair_of(data[CHAIN], key))


def _names_in(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [name.lower() for name in names.get_values_for_type(x509.DNSName)]


def _usable(pair: Pair) -> Pair:
    if not pair.begins_at <= certificates.now().timestamp() < pair.expires_at:
        span = f"from {show_moment(pair.begins_at)} to {show_moment(pair.expires_at)}"
        raise Invalid(f"has a certificate that is valid only {span}.")
    with os.fdopen(os.memfd_create("certificate"), "w") as file:
        print(pair.key, pair.chain, sep="", file=file, flush=True)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        except ssl.SSLError as error:
            raise Invalid(f"has a certificate that TLS refuses ({error.reason}).") from None
    return pair
