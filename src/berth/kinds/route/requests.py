"""What the server's issuer has to tell of a host's certificate. News for a host that has changed hands is dropped."""

from berth.core.events import KindRequest
from berth.core.state.cluster import Cluster
from berth.kinds.route import sites
from berth.kinds.route.record import Certificate, CertificateRecord, Failure
from berth.kinds.route.sites import Claim
from berth.model.api.status import show_moment


class _CertificateNews(KindRequest, frozen=True):
    host: str

    def execute(self, cluster: Cluster) -> None:
        claim = cluster.table(Claim).get(self.host)
        if claim is None or claim.lead.key.namespace != self.key.namespace:
            return
        blank = CertificateRecord(id=self.host, route=self.key)
        record = cluster.table(CertificateRecord).setdefault(self.host, blank)
        self.amend(cluster, record)
        cluster.save(record)
        sites.publish(cluster, self.host)
        for route in claim.routes:
            cluster.mark_changed(route.key)

    def amend(self, cluster: Cluster, record: CertificateRecord) -> None:
        raise NotImplementedError


class Challenged(_CertificateNews, frozen=True):
    challenges: dict[str, str]

    def amend(self, cluster: Cluster, record: CertificateRecord) -> None:
        record.challenges = self.challenges


class Issued(_CertificateNews, frozen=True):
    certificate: Certificate

    def amend(self, cluster: Cluster, record: CertificateRecord) -> None:
        record.held, record.failure, record.challenges = (held := self.certificate), None, {}
        words = f"The certificate of {self.host}, from {held.source.name}, lasts until {show_moment(held.expires_at)}."
        cluster.record_event(self.key, "CertificateIssued", words)


class NotIssued(_CertificateNews, frozen=True):
    failure: Failure
    withdraw: bool = False
    """The certificate that the host has must not be used either."""

    def amend(self, cluster: Cluster, record: CertificateRecord) -> None:
        if record.failure is None or record.failure.message != self.failure.message:
            cluster.record_event(self.key, "CertificateFailed", self.failure.message)
        record.held, record.failure, record.challenges = None if self.withdraw else record.held, self.failure, {}
