"""Converts the client and node actions of a scenario into engine commands."""

from functools import lru_cache
from typing import Any, TypeVar

import yaml

from ....events.units import from_milli
from ...config.queue_file import parse_queue_file
from ...engine.commands import applications, containers, nodes
from ...engine.commands.config import ApplyConfig
from ...engine.commands.recovery import ResumeService
from ...engine.commands.submit import DryRunSubmit, SubmitApplications
from ...engine.commands.transaction import Caller, Command
from ...simulation.engine_driver import build_node_spec
from ...wire.errors import InvalidError, NotFoundError
from ...wire.requests import ForeignSpec, ReleaseSpec
from ..checker.reference_model import ALLOCATED_STATES, ModelContainer, ReferenceModel
from .backend import ADMIN
from .event_trace import EventTrace
from .schema import CallerIdentity, NodeReturn, QueueFileBody, ReleaseArguments, ScenarioStep

T = TypeVar("T")

_ORPHAN_KEY_PREFIX = "orphan-"

_parse_queue_file_cached = lru_cache(maxsize=16)(parse_queue_file)


def to_list(value: list[T] | T | None) -> list[T]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def build_config_command(body: QueueFileBody, **options: bool) -> ApplyConfig:
    text = body if isinstance(body, str) else yaml.dump(body, Dumper=yaml.CSafeDumper)
    return ApplyConfig(text, *_parse_queue_file_cached(text), **options)


def build_caller(identity: str | CallerIdentity | None) -> Caller:
    if identity is None or isinstance(identity, str):
        return Caller(identity) if identity else ADMIN
    role = identity.role or ("node" if identity.node else "user")
    return Caller(identity.user or identity.node or role, role, identity.groups, identity.node)


class CommandBuilder:
    """Builds commands, resolving container names with `trace` and `model`."""

    def __init__(self, trace: EventTrace, model: ReferenceModel) -> None:
        self._trace = trace
        self._model = model

    def build_command(self, action: str, step: ScenarioStep) -> Command[Any]:
        argument = getattr(step, action)
        match action:
            case "submit":
                return (DryRunSubmit if step.dry_run else SubmitApplications)(to_list(argument))
            case "request":
                return applications.AddRequests(argument.application, argument.requests)
            case "start":
                return containers.StartContainers(self._resolve_container_ids(argument))
            case "release":
                release = (
                    argument
                    if isinstance(argument, ReleaseArguments)
                    else ReleaseArguments(to_list(argument))
                )
                ids = self._resolve_container_ids(release.ids)[: release.count]
                spec = ReleaseSpec(ids, release.exit_code, signalled=release.signalled)
                spec.cancelled = release.cancelled
                return containers.ReleaseContainers(spec)
            case "cancel":
                return applications.CancelWorkload(self._trace.resolve_id(argument))
            case "move":
                return applications.MoveApplication(argument.application, argument.queue)
            case "renew":
                return applications.RenewLease(argument)
            case "adopt":
                return containers.AdoptContainers(to_list(argument))
            case "refuse_preemption":
                return containers.RefusePreemption(self._resolve_container_ids(argument))
            case "config":
                return build_config_command(argument, dry_run=step.dry_run)
            case "resume":
                return ResumeService()
            case _:
                return _build_node_command(action, argument)

    def _resolve_container_ids(self, names: str | list[str]) -> list[str]:
        """Return the ids for `names`. An application expands to its allocated containers."""
        ids: list[str] = []
        for name in to_list(names):
            if application := self._model.applications.get(name):
                ids += [
                    id
                    for id, container in application.containers.items()
                    if container.state in ALLOCATED_STATES
                ]
            else:
                ids.append(self._trace.resolve_id(name))
        return ids

    def build_reconciliation_commands(self, report: NodeReturn) -> list[Command[Any]]:
        """Return the commands of a reconnecting node. Only the last makes it schedulable."""
        node, node_id = self._model.nodes.get(report.node), report.node
        if node is None:
            raise NotFoundError(f"there is no node {node_id}")
        if node.spec.agent:
            raise InvalidError(f"node {node_id} has an agent, which reports by itself: use recover")
        running = self._resolve_container_ids(report.running)
        orphans = {
            _ORPHAN_KEY_PREFIX + id: container
            for id in running
            if isinstance(container := self._model.ended.get(id), ModelContainer)
        }
        commands: list[Command[Any]] = [
            nodes.PutForeign(
                node_id, key, ForeignSpec(_get_resources(container)), container.devices
            )
            for key, container in orphans.items()
        ]
        stale_keys = [
            key for key in node.foreign if key.startswith(_ORPHAN_KEY_PREFIX) and key not in orphans
        ]
        commands += [nodes.DeleteForeign(node_id, key) for key in stale_keys]
        if missing := [id for id in node.containers if id not in running]:
            commands.append(containers.ReportLost(missing, "its node returned without it"))
        return [*commands, nodes.RegisterNodes([build_node_spec(node.spec)])]


def _get_resources(container: ModelContainer) -> dict[str, Any]:
    return {name: from_milli(amount) for name, amount in container.resources.items()}


def _build_node_command(action: str, argument: Any) -> Command[Any]:
    match action:
        case "register":
            return nodes.RegisterNodes(to_list(argument))
        case "device":
            return nodes.SetDeviceHealth(argument.node, argument.index, argument.healthy)
        case "foreign":
            spec = ForeignSpec(argument.resources, argument.static, argument.ports)
            return nodes.PutForeign(argument.node, argument.key, spec)
        case "remove_foreign":
            return nodes.DeleteForeign(argument.node, argument.key)
        case _:
            command_types = {"drain": nodes.DrainNode, "undrain": nodes.UndrainNode}
            return command_types.get(action, nodes.RemoveNode)(argument)
