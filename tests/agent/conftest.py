import pytest

from tests.support.agent import AgentProcess, stop_supervisor
from tests.support.service import ServiceProcess


@pytest.fixture
def start_agent():
    """Return `start_agent(service, "n1")`. Its agents and their jobs end after the test."""
    started = []

    def start_and_track(*arguments, **options):
        started.append(AgentProcess(*arguments, **options))
        return started[-1].start()

    yield start_and_track
    for agent in started:
        agent.close()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A service with a local node, shared by the tests of a module."""
    flags = ("--local-node", "--resources", "cpu=4,memory=1Gi,gpu=2")
    with ServiceProcess(tmp_path_factory.mktemp("cluster"), *flags) as service:
        yield service
    stop_supervisor(service.data / "node")
