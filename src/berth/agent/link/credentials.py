"""What a node gets when it joins, kept in its folder: a token for the server, and a certificate for other nodes."""

import logging
import ssl
from collections.abc import Sequence, Set
from pathlib import Path

import msgspec
from msgspec.structs import replace

from berth.agent.link.revocations import RevocationList
from berth.model.api.access import Joined
from berth.model.data_folder import CERTIFICATE_FILE, CREDENTIAL_FILE, REVOCATIONS_FILE
from berth.model.errors import BerthError
from berth.net import certificates
from berth.system.files import replace_file

log = logging.getLogger(__name__)


class Credential(msgspec.Struct, frozen=True, kw_only=True):
    token: str
    authority: str
    servers: list[str]
    """Where it last reached its server."""


def read_credential(folder: Path) -> Credential | None:
    path = folder / CREDENTIAL_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Credential)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        raise BerthError(f"{path} is damaged. Remove it, and start the agent with a join token.") from None


class NodeTls:
    """Mutual TLS between routers. The two contexts last, and are renewed in place; while empty, handshakes fail."""

    def __init__(self, revoked: RevocationList) -> None:
        self._revoked = revoked
        self.server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in (self.server, self.client):
            context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
        # A resumed session would skip the check of a certificate that has expired since.
        self.server.num_tickets = 0

    def is_revoked(self, names: Set[str]) -> bool:
        return self._revoked.covers(names)

    def load(self, authority: str, certificate: Path) -> None:
        for context in (self.server, self.client):
            context.load_verify_locations(cadata=authority)
            context.load_cert_chain(certificate)


class Credentials:
    def __init__(self, folder: Path) -> None:
        self._folder, self._certificate = folder, folder / CERTIFICATE_FILE
        self.held = read_credential(folder)
        self.revoked = RevocationList(folder / REVOCATIONS_FILE)
        self.tls = NodeTls(self.revoked)
        if self.held:
            try:
                self.tls.load(self.held.authority, self._certificate)
            except OSError as error:
                log.warning("%s cannot be used (%s). The server will be asked for another.", self._certificate, error)
                self._certificate.unlink(missing_ok=True)

    @property
    def certificate_is_due(self) -> bool:
        return certificates.needs_renewal(self._certificate)

    def take(self, joined: Joined, key: certificates.PrivateKey, servers: Sequence[str]) -> None:
        # In this order a crash leaves at worst no certificate, which is then renewed, and never another authority's.
        self._certificate.unlink(missing_ok=True)
        self._keep(Credential(token=joined.token, authority=joined.authority, servers=list(servers)))
        self.take_certificate(joined.certificate, key)

    def take_certificate(self, certificate: str, key: certificates.PrivateKey) -> None:
        assert self.held
        certificates.save(self._certificate, key, certificate)
        self.tls.load(self.held.authority, self._certificate)

    def remember(self, servers: Sequence[str]) -> None:
        if self.held and self.held.servers != list(servers):
            try:
                self._keep(replace(self.held, servers=list(servers)))
            except OSError as error:
                log.warning("The server's address cannot be kept for the next start: %s", error)

    def forget(self) -> None:
        self.held = None
        for path in (self._certificate, self._folder / CREDENTIAL_FILE):
            path.unlink(missing_ok=True)

    def _keep(self, credential: Credential) -> None:
        replace_file(self._folder / CREDENTIAL_FILE, msgspec.json.encode(credential), durable=True)
        self.held = credential
