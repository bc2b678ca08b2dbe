import pytest

from tests.engine.harness import EngineHarness


@pytest.fixture
async def harness():
    return await EngineHarness().start()
