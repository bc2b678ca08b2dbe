"""Rejects names that a scenario never defines, because a misspelled name would pass as `absent`."""

from collections import Counter
from collections.abc import Iterator

from ....events import event_types
from ....events.queue_config import QueueConfig
from ....events.records import Record
from ...common.yaml.loader import format_suggestion
from ...wire.requests import ApplicationSpec, RequestSpec
from .command_builder import build_caller, to_list
from .expectations import DocumentPath, ExpectationError
from .schema import Expectation, Scenario, ScenarioStep, flatten_steps
from .state_inspector import split_queue_name

_RECOVERY_QUEUE = "@recovery@"
# The kind of object that each field of an event names.
_EVENT_FIELD_KINDS = {
    **dict.fromkeys(("container", "by", "replaces"), "container"),
    **{kind: kind for kind in ("application", "node", "queue")},
}


class KnownNames:
    """The names that any step tries to create, and those in the events of this run so far."""

    def __init__(self, scenario: Scenario) -> None:
        self._names: dict[str, set[str]] = {kind: set() for kind in _EVENT_FIELD_KINDS.values()}
        self._container_counts = Counter[str]()
        # The values from which a placement rule could derive a queue name.
        self._queue_segments = {_RECOVERY_QUEUE}
        self._names["node"].update(spec.id for spec in (*scenario.nodes, *scenario.agents))
        for step in flatten_steps(scenario.steps):
            self._add_step(step)

    def _add_step(self, step: ScenarioStep) -> None:
        names = self._names
        for spec in to_list(step.submit):
            self._add_submission(spec, step)
        if step.request:
            self._add_requests(step.request.application, step.request.requests)
        for adoption in to_list(step.adopt):
            names["container"].add(adoption.id)
        names["node"].update(spec.id for spec in to_list(step.register))
        if step.agent:
            names["node"].add(step.agent.id)
        if step.move:
            names["queue"].add(step.move.queue)

    def _add_submission(self, spec: ApplicationSpec, step: ScenarioStep) -> None:
        caller = build_caller(step.as_)
        self._queue_segments.update((caller.user, *caller.groups, *spec.tags.values()))
        if spec.queue:
            self._names["queue"].add(spec.queue)
            self._queue_segments.add(spec.queue)
        if spec.id:
            self._names["application"].add(spec.id)
        self._add_requests(spec.id or "", spec.requests)

    def _add_requests(self, application: str, requests: list[RequestSpec]) -> None:
        self._names["container"].update(request.id for request in requests if request.id)
        self._container_counts[application] += sum(request.count for request in requests)

    def add_records(self, records: list[Record]) -> None:
        names = self._names
        for event in (record.event for record in records):
            match event:
                case event_types.ApplicationSubmitted():
                    names["application"].add(event.application)
                    names["queue"].add(event.queue)
                case event_types.ContainerRequested() | event_types.ContainerAdopted():
                    names["container"].update(event.containers)
                    self._container_counts[event.application] += 0
                case event_types.QueueCreated():
                    names["queue"].add(event.queue)
                case event_types.ConfigChanged():
                    for partition in event.config.partitions:
                        names["queue"].update(_list_queue_paths("root", partition.root))
                case _:
                    pass

    def check_step(self, step: ScenarioStep) -> None:
        """Check the names in `step` for which a misspelling would cause no other error."""
        running_names = step.return_.running if step.return_ else []
        for name in running_names:
            if name not in self._names["application"]:
                self._check_name("container", name, ("return", "running"))
        if step.expect:
            for kind, name, path in _list_unverified_names(step.expect):
                self._check_name(kind, name, ("expect", *path))

    def _check_name(self, kind: str, name: str, path: DocumentPath) -> None:
        if not self._is_known(kind, name):
            actual = f"that no step and no event has the {kind} {name}"
            raise ExpectationError(
                path, "a known name", actual + format_suggestion(name, self._names[kind])
            )

    def _is_known(self, kind: str, name: str) -> bool:
        if kind == "queue":
            name = split_queue_name(name)[1]
            parent, _, segment = name.rpartition(".")
            if segment in self._queue_segments and self._is_known(kind, parent):
                return True
        elif kind == "container":
            # A later attempt is known if the first is, so that its absence can be expected.
            name = name.partition("#")[0]
            application, slash, number = name.rpartition("/")
            if slash and number.isdecimal() and application in self._container_counts:
                # The count is 0 if no step gives the application's id.
                return 1 <= int(number) <= (self._container_counts[application] or int(number))
        return name in self._names[kind]


def _list_queue_paths(path: str, config: QueueConfig) -> Iterator[str]:
    yield path
    for child in config.children:
        yield from _list_queue_paths(f"{path}.{child.name}", child)


def _list_unverified_names(expectation: Expectation) -> Iterator[tuple[str, str, DocumentPath]]:
    """Yield the kind, name and path of each object whose expectation holds if it never existed."""
    for kind, objects in (
        ("container", expectation.containers),
        ("application", expectation.applications),
        ("queue", expectation.queues),
        ("node", expectation.nodes),
    ):
        yield from ((kind, n, (f"{kind}s", n)) for n in objects if objects[n] == "absent")
    for index, pattern in enumerate(expectation.events):
        if pattern.get("count") != 0:
            continue
        for field, kind in _EVENT_FIELD_KINDS.items():
            if isinstance(pattern.get(field), str):
                yield kind, pattern[field], ("events", index, field)
