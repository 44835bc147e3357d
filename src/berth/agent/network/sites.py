"""Gives the router its sites, and keeps each in a file, so that the next agent serves them with no server."""

import logging
from hashlib import sha256
from pathlib import Path

import msgspec

from berth.model.link.sites import Site, SiteChanges
from berth.net.sockets import cause_of
from berth.router.routing.sites import Sites
from berth.router.tls.certificates import Certificates
from berth.system.files import replace_file

log = logging.getLogger(__name__)


class SavedSites:
    def __init__(self, folder: Path, sites: Sites, certificates: Certificates) -> None:
        self._folder, self._sites, self._certificates = folder / "sites", sites, certificates

    def load(self) -> None:
        for file in self._folder.glob("[!.]*"):
            try:
                self._serve(*msgspec.json.decode(file.read_bytes(), type=tuple[str, Site]))
            except (OSError, msgspec.DecodeError) as error:
                log.warning("Cannot read %s: %s. Its host is served once the server answers.", file, error)

    def apply(self, changes: SiteChanges) -> None:
        gone = dict.fromkeys(self._sites) if changes.whole else {}
        for host, site in (gone | changes.sites).items():
            if site != self._served(host):
                self._serve(host, site)
                self._save(host, site)

    def clear(self) -> None:
        """The node is no longer the cluster's, and must keep none of its keys."""
        self.apply(SiteChanges(0, whole=True))

    def _served(self, host: str) -> Site | None:
        return self._sites[host][0] if host in self._sites else None

    def _serve(self, host: str, site: Site | None) -> None:
        if site:
            self._sites.put(host, site)
        else:
            self._sites.pop(host, None)
        if not (site and site.key):
            self._certificates.remove(host)
            return
        try:
            self._certificates.install(host, (site.key + site.chain).encode())
        except OSError as error:
            log.warning("The certificate of %s cannot be used on this node: %s", host, error)

    def _save(self, host: str, site: Site | None) -> None:
        file = self._folder / sha256(host.encode()).hexdigest()
        try:
            if site:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                replace_file(file, msgspec.json.encode((host, site)))
            else:
                file.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Cannot write %s: %s. The next agent gets %s from the server.", file, cause_of(error), host)
