"""The certificates that the API shows, and their renewal.

Berth's clients ask for `SERVER_NAME` and get the certificate from the cluster's authority, which their token
pins. Everyone else gets the user's own certificate if there is one. So that may come, go or change its issuer,
and no token or node notices.
"""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from berth.model.errors import Invalid
from berth.net import certificates
from berth.net.trust import SERVER_NAME
from berth.server.auth.authority import Authority
from berth.system.files import replace_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UserCertificate:
    certificate: Path
    key: Path
    issuers: Path | None = None
    """The certificates between it and the root that its clients trust."""


class ServerTls:
    def __init__(self, folder: Path, authority: Authority, hosts: Sequence[str], user: UserCertificate | None) -> None:
        self._folder, self._authority, self._hosts, self._user = folder, authority, hosts, user
        self._own_file = folder / "server.pem"
        self._own_context = self._certify()
        self._user_context: ssl.SSLContext | None = None
        self._user_files: list[bytes] = []
        self._load_user_certificate()

    @property
    def context(self) -> ssl.SSLContext:
        """For the next connection."""
        return self._user_context or self._own_context

    async def keep_renewed(self) -> None:
        while True:
            await asyncio.sleep(certificates.CHECK_PERIOD_S)
            try:
                if certificates.needs_renewal(self._own_file):
                    self._own_context = self._certify()
                self._load_user_certificate()
            except (OSError, Invalid) as error:
                log.warning("The server keeps the certificate that it has: %s", error)

    def _certify(self) -> ssl.SSLContext:
        key = certificates.new_key()
        certificates.save(self._own_file, key, self._authority.certify_server(key.public_key(), self._hosts))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._own_file)
        return context

    def _load_user_certificate(self) -> None:
        if (user := self._user) is None:
            return
        context, chain = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._folder / "chain.pem"
        try:
            files = [path.read_bytes() for path in (user.key, user.certificate, user.issuers) if path]
            if files == self._user_files:
                return
            if user.issuers:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(user.issuers)
            replace_file(chain, b"\n".join(files[1:]))
            # Without a password of its own, OpenSSL would ask the terminal for an encrypted key's.
            context.load_cert_chain(chain, user.key, password="")
        except ssl.SSLError as error:
            raise Invalid(
                f"{user.certificate} and {user.key} cannot be used for TLS ({error.reason or 'not PEM'}). Give "
                "--tls-cert and --tls-ca certificates, and --tls-key the unencrypted key of the first, all in PEM."
            ) from None
        except OSError as error:
            raise Invalid(f"Cannot use {error.filename}: {error.strerror}.") from None
        context.sni_callback = self._select_by_sni
        self._user_context, self._user_files = context, files

    def _select_by_sni(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
        if name == SERVER_NAME:
            connection.context = self._own_context
