import pytest

from tests.scheduling.nodes.node_harness import NodeHarness


@pytest.fixture
def harness():
    return NodeHarness()
