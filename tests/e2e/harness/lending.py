"""One cluster for many tests in turn, since starting a daemon costs more than most tests do."""

from contextlib import ExitStack, contextmanager

from tests.e2e.harness.cluster import Cluster


class Lender:
    """Keeps its cluster for as long as each borrower passes, leaves the daemons alone, and can be cleared away."""

    def __init__(self, new_folder, start):
        self._new_folder, self._start = new_folder, start
        self._lifetime, self._cluster = ExitStack(), None

    def close(self):
        self._cluster = None
        self._lifetime.close()

    @contextmanager
    def lend(self, has_passed):
        with ExitStack() as unless_kept:
            unless_kept.callback(self.close)
            if self._cluster is None:
                self._cluster = self._lifetime.enter_context(Cluster(self._new_folder()))
                self._start(self._cluster)
            daemons = self._daemons()
            yield self._cluster
            if has_passed() and self._daemons() == daemons:
                self._cluster.clear()
                unless_kept.pop_all()

    def _daemons(self):
        return [machine.running and machine.process for machine in self._cluster.machines]
