"""A router on another machine, as Berth's own clients reach it."""

import asyncio
import json
import urllib.request

import aiohttp
import httpx
import pytest

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.network import Network
from tests.paths import EXAMPLES


async def count_with_aiohttp(endpoint):
    async with aiohttp.ClientSession(endpoint.url, headers=endpoint.headers) as session:
        return (await (await session.post("/count", ssl=endpoint.ssl)).json(content_type=None))["count"]


@pytest.mark.slow
def test_a_token_crosses_the_network_only_over_tls(tmp_path):
    with Network() as network, Cluster(tmp_path) as cluster:
        site = network["n1"]
        cluster.up("--host", site.address, "--router-host", site.address, prefix=site.prefix)
        (a,) = cluster.actors("process", "a")
        endpoint = cluster.client.actors.get("a").endpoint()

        in_the_clear = fetch(cluster.router, "POST", "/count", None, endpoint.headers | {"X-Forwarded-Proto": "https"})
        assert (in_the_clear.status, in_the_clear.json["reason"], a.state) == (403, "TlsRequired", "Suspended")

        url = f"{endpoint.url}/count"
        assert url.startswith(f"https://{site.address}:")
        assert httpx.post(url, headers=endpoint.headers, verify=endpoint.ssl, trust_env=False).json()["count"] == 1
        direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=endpoint.ssl)
        with urllib.request.build_opener(*direct).open(urllib.request.Request(url, b"", endpoint.headers)) as reply:
            assert json.load(reply)["count"] == 2
        assert asyncio.run(count_with_aiohttp(endpoint)) == 3
        with pytest.raises(httpx.ConnectError, match=r"not valid for 'router\.berth'"):
            httpx.get(cluster.api_url, verify=endpoint.ssl, trust_env=False)

        cluster.cli("apply", "-f", EXAMPLES / "stream.yaml")
        for flags in ((), ("--router", endpoint.url)):
            assert json.loads(cluster.cli("tail", "clock", "--count", 1, *flags).stdout)["greeting"] == "hello"
