import pytest
import uvloop
from msgspec.structs import asdict

from tests.unit.router.authority import Authority
from tests.unit.router.rig import Rig


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def rig(request):
    """A listening router. `@limits(...)` on a test changes its bounds."""
    async with Rig(**getattr(request, "param", {})) as rig:
        yield rig


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
async def far(rig, authority):
    """A second node with the same bounds. `rig` is the first, and each can reach the other."""
    async with Rig(**asdict(rig.table.limits)) as far:
        await rig.join("near", authority)
        await far.join("far", authority)
        yield far
