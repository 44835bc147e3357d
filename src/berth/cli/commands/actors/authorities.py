"""Having other people's programs trust a server's certificate, which Berth's own clients check by a token's pin."""

import os
import socket
import ssl
from contextlib import closing, suppress
from http.client import HTTPSConnection
from pathlib import Path

from berth.model.errors import Invalid
from berth.net import trust
from berth.net.addresses import ServerAddress
from berth.system.files import replace_file

TIMEOUT_S = 10.0


def variables(address: ServerAddress, token: str) -> dict[str, str]:
    """Empty if the usual authorities will do. Otherwise they name a file that has those, and the cluster's."""
    if not address.tls or _objection(address, usual := _usual_authorities()) is None:
        return {}
    own = _fetch_authority(address, pin := trust.require_pin(token))
    if objection := _objection(address, usual + own):
        mend = "Set BERTH_SERVER to an address that is in it, or start the server with this one as --advertise."
        raise Invalid(f"E2B's clients would refuse the certificate of {address}: {objection} {mend}")
    _folder().mkdir(parents=True, exist_ok=True)
    replace_file(bundle := _folder() / f"{pin}.pem", (usual + own).encode())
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
        with socket.create_connection((address.host, address.port), TIMEOUT_S) as connection:
            context.wrap_socket(connection, server_hostname=address.host).close()
    except ssl.SSLCertVerificationError as error:
        return f"{error.verify_message.rstrip('.')}."
    return None


def _fetch_authority(address: ServerAddress, pin: str) -> str:
    context = trust.unverified_context()
    with closing(HTTPSConnection(address.host, address.port, timeout=TIMEOUT_S, context=context)) as connection:
        connection.request("GET", trust.AUTHORITY_PATH)
        offered = connection.getresponse().read(trust.MAX_AUTHORITY_BYTES)
    (certificate,) = trust.pinned_context(offered, pin, str(address)).get_ca_certs(binary_form=True)
    return ssl.DER_cert_to_PEM_cert(certificate)
