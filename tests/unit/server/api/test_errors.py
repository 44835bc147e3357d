"""What the server logs when a route fails."""

from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from berth.server.api.responses import errors_as_json


@pytest.mark.parametrize(
    ("error", "closing", "logged"),
    [(ConnectionResetError, True, False), (ConnectionResetError, False, True), (KeyError, True, True)],
)
async def test_a_caller_that_has_left_is_no_fault_of_the_servers(caplog, error, closing, logged):
    async def failing(_):
        raise error

    await errors_as_json(make_mocked_request("GET", "/v1/link", transport=Mock(is_closing=lambda: closing)), failing)

    assert ("Traceback" in caplog.text) == logged
