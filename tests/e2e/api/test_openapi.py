"""The OpenAPI document against a real server, with requests that schemathesis makes up from it.

The server has no node, so nothing that is applied runs. `BERTH_EXAMPLES=500` and `BERTH_SEED=1` look further.
"""

import os
from contextlib import closing

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

from berth.client.location import local_token
from berth.model.link.messages import PROTOCOL
from berth.model.names import Kind
from tests.e2e.harness import manifests
from tests.e2e.harness.waiting import PATIENCE_S

CONFORMANCE = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
OPEN = {"/v1/openapi.json", "/v1/ca", "/livez", "/readyz", "/readyz/{check}"}
ENDLESS = ("application/x-ndjson", "text/event-stream")

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")

TASK = {"command": ["true"]}
SPECS = {
    "WorkerPool": {"workers": 1},
    "CpuPools": {"pools": {"fast": {"type": "exclusive", "cpus": "1"}}},
    "Topology": {"levels": ["rack"]},
    "Flavor": {},
    "Queue": {"quota": [{"resources": {"cpu": {"nominal": "1"}}}]},
    "QueueAlias": {"queue": "queues"},
    "ServiceAlias": {"to": "web"},
    "PriorityClass": {"value": 1},
    "Quota": {},
    "Config": {"data": {"a": "b"}},
    "Secret": {"data": {"a": "b"}},
    "ActorTemplate": {"task": TASK},
    "Actor": {"template": "actortemplates"},
    "Job": {"task": TASK},
    "CronJob": {"schedule": "0 0 1 1 *", "job": {"task": TASK}},
    "Service": {"task": TASK},
    "Stream": {"stages": [{"name": "main", "task": TASK}]},
}
ONE_OF_EACH = [manifests.document(kind, Kind(kind).plural, spec) for kind, spec in SPECS.items()]


class Prober:
    def __init__(self, cluster):
        self.cluster, self._session = cluster, cluster.clean_ups.enter_context(requests.Session())
        self._session.trust_env = False
        self._schema = schemathesis.openapi.from_dict(cluster.api("GET", "/v1/openapi.json", token="").json)
        self.operations = [each.ok() for each in self._schema.get_all_operations()]
        self.token = local_token(cluster.machines[0].folder).strip()

    def send(self, case, token):
        """Its reply must be as the document says. Of one that may never end, only the head is read."""
        if case.operation.query.get("timeout") is not None and _is_patient((case.query or {}).get("timeout")):
            case.query = (case.query or {}) | {"timeout": 0}
        request = case.as_transport_kwargs(self.cluster.api_url)
        request["headers"] = {name: value for name, value in request["headers"].items() if name != "Authorization"}
        request["headers"] |= {"Authorization": f"Bearer {token}"} if token else {}
        with closing(self._session.request(**request, stream=True, timeout=PATIENCE_S, allow_redirects=False)) as reply:
            if reply.headers.get("Content-Type", "").startswith(ENDLESS):
                reply.raw.close()
                reply._content = b""
            case.validate_response(reply, checks=CONFORMANCE)
        # With no node, much is out of reach or runs out of time. Any other failure of the server's is a bug.
        assert reply.status_code < 500 or reply.status_code in (503, 504), reply.text
        assert reply.status_code != 503 or "internal error" not in reply.text
        return reply

    def try_out(self, operation, examples, token, judge, modes=tuple(schemathesis.GenerationMode)):
        @seed(int(os.environ.get("BERTH_SEED", 0)))
        @settings(
            max_examples=examples,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # The server remembers, so no failure can be counted on to come again.
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]), st.integers(0, 3))
        def attempt(case, astray):
            if astray < 3:
                _aim(case)
            judge(self.send(case, token))

        attempt()


def _is_patient(timeout):
    """Whether the server would take it for a wait. What it must refuse is left as it is."""
    try:
        return timeout is None or 0 < float(timeout) <= 10 * 365 * 86400
    except (TypeError, ValueError):
        return not isinstance(timeout, str)


def _aim(case):
    """At an object that exists, and past the first refusals, which chance alone would never get."""
    if "name" in (case.path_parameters or {}):
        case.path_parameters["name"] = case.path_parameters.get("kind") or case.path.split("/")[2]
    if isinstance(case.query, dict):
        case.query.pop("namespace", None)
        if "protocol" in case.query:
            case.query["protocol"] = PROTOCOL


@pytest.fixture
def prober(server):
    return Prober(server)


def with_a_token(prober, examples, modes):
    served = set()
    # Deletes come last, so that the rest find their objects.
    for operation in sorted(prober.operations, key=lambda operation: operation.method == "delete"):
        if operation.method != "delete":
            prober.cluster.apply(*ONE_OF_EACH)

        def judge(reply, label=operation.label):
            assert reply.status_code != 401
            served.update([label] * reply.ok)

        prober.try_out(operation, examples, prober.token, judge, modes)
    return served


def require_each_kind_described(prober):
    prober.cluster.apply(*ONE_OF_EACH)
    (get,) = (each for each in prober.operations if each.label == "GET /v1/{kind}/{name}")
    for kind in SPECS:
        case = get.Case(path_parameters={"kind": Kind(kind).plural, "name": Kind(kind).plural})
        reply = prober.send(case, prober.token)
        assert reply.ok

    whole = reply.content
    for field in (b'"workers":1,', b'"resubmits":0'):  # The last is a Stream: one of its spec, one of its status.
        assert field in whole
        reply._content = whole.replace(field, field.replace(b":", b':"many","other":'))
        with pytest.raises(BaseExceptionGroup):
            case.validate_response(reply, checks=CONFORMANCE)


def test_replies_to_a_token_are_as_the_document_says(prober):
    require_each_kind_described(prober)
    served = with_a_token(prober, 4, [schemathesis.GenerationMode.POSITIVE])
    assert {"GET /metrics", "GET /v1/{kind}/{name}", "GET /v1/watch/{kind}", "POST /v1/jobs/{name}/suspend"} <= served


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_request_that_fits_or_breaks_the_document_finds_a_bug(prober):
    served = with_a_token(prober, int(os.environ.get("BERTH_EXAMPLES", 30)), list(schemathesis.GenerationMode))
    assert {"POST /v1/apply", "POST /v1/tokens", "POST /v1/services/{name}/scale"} <= served


@pytest.mark.shares_berth
def test_without_a_token_all_but_the_open_routes_give_401(prober):
    for operation in prober.operations:

        def judge(reply, is_open=operation.path in OPEN):
            assert (reply.status_code == 401) != is_open, reply.url

        assert (operation.definition.raw.get("security") == []) == (operation.path in OPEN)
        prober.try_out(operation, 1, "", judge, [schemathesis.GenerationMode.POSITIVE])
