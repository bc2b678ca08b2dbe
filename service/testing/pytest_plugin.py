"""The pytest plugin. Every pytest run loads it, so it imports Clew only inside the fixture."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .cluster import ClewCluster


@pytest.fixture
def clew_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator["ClewCluster"]:
    """A real Clew service for one test, which can kill it, restart it and drop its replies."""
    from .cluster import ClewCluster

    with ClewCluster(tmp_path_factory.mktemp("clew")) as cluster:
        yield cluster
