"""Having other people's programs trust a server's certificate, which Berth's own clients check by a token's pin.

Any tenant can have the cluster's authority sign for a host, by a Route. So those programs are never given that
authority as it is, but a trust anchor with its name and key that holds for the listed names alone (RFC 5937).
"""

import hashlib
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPSConnection
from ipaddress import IPv4Address, ip_network
from pathlib import Path

from berth.model.errors import Invalid
from berth.net import trust
from berth.net.addresses import ServerAddress
from berth.system.files import replace_file

TIMEOUT_S = 10.0


def variables(address: ServerAddress, token: str, domain: str | None) -> dict[str, str]:
    """Empty if the usual authorities will do. Otherwise they name a file that has those, and the cluster's.

    `domain` is that of the sandboxes, if their certificate is from the cluster's authority.
    """
    usual = _usual_authorities() if address.tls or domain else ""
    for_server = address.tls and _objection(address, usual) is not None
    if not (for_server or domain):
        return {}
    authority, own = _fetch(address, pin := trust.require_pin(token))
    anchor, names = _limited(authority, own if for_server else None, [domain] if domain else [])
    if for_server and (objection := _objection(address, usual + anchor)):
        mend = "Set BERTH_SERVER to an address that is in it, or start the server with this one as --advertise."
        raise Invalid(f"E2B's clients would refuse the certificate of {address}: {objection} {mend}")
    _folder().mkdir(parents=True, exist_ok=True)
    bundle = _folder() / f"{pin}-{hashlib.sha256(names.encode()).hexdigest()[:8]}.pem"
    replace_file(bundle, (usual + anchor).encode())
    return dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(bundle))


def _folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "berth" / "authorities"


def _usual_authorities() -> str:
    """Not a file that an earlier run has named."""
    paths = ssl.get_default_verify_paths()
    chosen = Path(paths.cafile if paths.cafile and Path(paths.cafile).parent != _folder() else paths.openssl_cafile)
    with suppress(FileNotFoundError):
        return chosen.read_text("ascii", errors="ignore") + "\n"
    return ""


def _objection(address: ServerAddress, authorities: str) -> str | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authorities.strip():
        context.load_verify_locations(cadata=authorities)
    try:
        _certificate_of(address, context, address.host)
    except ssl.SSLCertVerificationError as error:
        return f"{error.verify_message.rstrip('.')}."
    return None


def _certificate_of(address: ServerAddress, context: ssl.SSLContext, name: str) -> bytes | None:
    with (
        socket.create_connection((address.host, address.port), TIMEOUT_S) as connection,
        context.wrap_socket(connection, server_hostname=name) as secured,
    ):
        return secured.getpeercert(binary_form=True)


def _fetch(address: ServerAddress, pin: str) -> tuple[bytes, bytes | None]:
    """The authority's certificate and the server's, in DER."""
    context = trust.unverified_context()
    with closing(HTTPSConnection(address.host, address.port, timeout=TIMEOUT_S, context=context)) as connection:
        connection.request("GET", trust.AUTHORITY_PATH)
        offered = connection.getresponse().read(trust.MAX_AUTHORITY_BYTES)
    pinned = trust.pinned_context(offered, pin, str(address))
    (authority,) = pinned.get_ca_certs(binary_form=True)
    return authority, _certificate_of(address, pinned, trust.SERVER_NAME)


def _limited(authority: bytes, server: bytes | None, domains: Sequence[str]) -> tuple[str, str]:
    """The anchor in PEM, and a text of its names. Nothing checks an anchor's own signature, so any key makes that."""
    from cryptography import x509  # Only a server or a Route with such a certificate pays for this import.
    from cryptography.hazmat.primitives import hashes, serialization

    from berth.net.certificates import new_key

    names: list[x509.GeneralName] = [x509.DNSName(domain) for domain in domains]
    addresses = []
    if server:
        own = x509.load_der_x509_certificate(server).extensions.get_extension_for_class(x509.SubjectAlternativeName)
        names += map(x509.DNSName, own.value.get_values_for_type(x509.DNSName))
        addresses = own.value.get_values_for_type(x509.IPAddress)
    # A sort of name that has no entry would have no limit.
    names += (x509.IPAddress(ip_network(each)) for each in addresses or [IPv4Address(0)])

    real = x509.load_der_x509_certificate(authority)
    builder = x509.CertificateBuilder(
        issuer_name=real.issuer,
        subject_name=real.subject,
        public_key=real.public_key(),
        serial_number=real.serial_number,
        not_valid_before=real.not_valid_before_utc,
        not_valid_after=real.not_valid_after_utc,
        extensions=list(real.extensions),
    ).add_extension(x509.NameConstraints(permitted_subtrees=names, excluded_subtrees=None), critical=True)
    return builder.sign(new_key(), hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode(), repr(names)
