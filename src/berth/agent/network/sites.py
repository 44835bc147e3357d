"""Gives the router its sites, and keeps each in a file, so that the next agent serves them with no server."""

import logging
from pathlib import Path

from berth.agent.linux.record_folder import RecordFolder
from berth.model.link.sites import Site, SiteChanges
from berth.router.routing.sites import Sites
from berth.router.tls.certificates import Certificates

log = logging.getLogger(__name__)


class SavedSites:
    def __init__(self, folder: Path, sites: Sites, certificates: Certificates) -> None:
        self._saved = RecordFolder(folder / "sites", tuple[str, Site])
        self._sites, self._certificates = sites, certificates

    def load(self) -> None:
        for host, site in self._saved.load().items():
            self._serve(host, site)

    def apply(self, changes: SiteChanges) -> None:
        gone = dict.fromkeys(self._sites) if changes.whole else {}
        for host, site in (gone | changes.sites).items():
            if site != self._served(host):
                self._serve(host, site)
                self._saved.put(host, site)

    def clear(self) -> None:
        """The node is no longer the cluster's, and must keep none of its keys."""
        self.apply(SiteChanges(0, whole=True))

    def _served(self, host: str) -> Site | None:
        return self._sites[host][0] if host in self._sites else None

    def _serve(self, host: str, site: Site | None) -> None:
        if site:
            self._sites.put(host, site)
        else:
            self._sites.remove(host)
        if not (site and site.key):
            self._certificates.remove(host)
            return
        try:
            self._certificates.install(host, (site.key + site.chain).encode())
        except OSError as error:
            log.warning("The certificate of %s cannot be used on this node: %s", host, error)
