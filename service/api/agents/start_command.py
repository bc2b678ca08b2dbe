"""Builds the `StartCommand` for an allocated container."""

from ....projections.state.workloads import Application, Container
from ...wire.agent_protocol import ContainerDescriptor, GangMembership, StartCommand

# By application and gang name: the rank of each member, and the hosts by rank.
GangRankCache = dict[tuple[Application, str], tuple[dict[str, int], list[str]]]


def build_start_command(container: Container, gang_cache: GangRankCache) -> StartCommand:
    """Return the command without its environment. `gang_cache` memoizes each gang's ranks."""
    request = container.request
    application, options, launch = request.application, request.options, request.launch
    assert launch
    descriptor = ContainerDescriptor(
        container.id,
        application.id,
        application.spec.user,
        application.queue.path,
        request.requirement.resources,
        request.logged_at,
        application.spec.groups,
        options.priority,
        request.master,
        application.spec.ends_with_master,
        options.preemptible,
        container.devices,
        options.ports,
        submitted_at=application.logged_at,
        request_serial=request.ordering_serial,
        index=container.index,
        attempt=request.attempt,
        retried=request.retried,
    )
    gang = None
    if options.gang:
        if (key := (application, options.gang)) not in gang_cache:
            gang_cache[key] = _compute_gang_ranks(*key)
        ranks, hosts = gang_cache[key]
        gang = GangMembership(options.gang, ranks[container.id], hosts)
    return StartCommand(
        descriptor,
        launch.command,
        launch.cwd,
        by_admin=application.spec.by_admin,
        index=container.index,
        count=request.size,
        attempt=request.attempt,
        gang=gang,
        max_runtime=options.max_runtime,
        grace=application.queue.policy.preemption_grace,
        umask=launch.umask,
        rlimits=dict(launch.rlimits),
        byte_escapes=launch.byte_escapes,
    )


def _compute_gang_ranks(application: Application, gang: str) -> tuple[dict[str, int], list[str]]:
    """Return the ranks and hosts. Ranks follow request order, so a later attempt keeps its rank."""
    members = [c for c in application.containers.values() if c.request.options.gang == gang]
    first_rank: dict[int, int] = {}
    hosts: list[str] = []
    for request_serial, size in sorted(
        {member.request.ordering_serial: member.request.size for member in members}.items()
    ):
        first_rank[request_serial] = len(hosts)
        hosts += [""] * size
    ranks = {
        member.id: first_rank[member.request.ordering_serial] + member.index for member in members
    }
    for member in members:
        if node := member.node:
            hosts[ranks[member.id]] = (node.spec.agent and node.spec.agent.host) or node.id
    return ranks, hosts
