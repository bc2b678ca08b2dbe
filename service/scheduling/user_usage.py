"""Counts each user's live applications, containers and text, for the admission limits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ...events.specs import SchedulingOptions
from ...projections.state.workloads import Application, Container

# The bytes of text for each application and container that do not count against any limit.
FREE_TEXT_BYTES = 2048
# The bytes that each string counts for in addition to its length.
_STRING_OVERHEAD_BYTES = 16
_MAX_CACHED_OPTIONS = 1000


class UserUsage:
    """Counters by user name."""

    def __init__(self, applications: Iterable[Application]) -> None:
        self.applications: Counter[str] = Counter()
        self.containers: Counter[str] = Counter()
        self.text_bytes: Counter[str] = Counter()
        # By application or container id, for the few that exceed `FREE_TEXT_BYTES`.
        self._text_bytes_by_id: dict[str, int] = {}
        # Options that are known to be within `FREE_TEXT_BYTES` in a request without a command.
        self._uncharged_options: set[SchedulingOptions] = set()
        for application in applications:
            self.add_application(application)
            self.containers[application.spec.user] += len(application.containers)
            request, size = None, 0
            for container in application.containers.values():
                if container.request is not request:
                    request, size = container.request, _count_stored_text(container)
                if size:
                    self._charge_text(application, (container.id,), size)

    def add_application(self, application: Application) -> None:
        spec = application.spec
        self.applications[spec.user] += 1
        if size := count_application_text(spec.name, spec.tags):
            self._charge_text(application, (application.id,), size)

    def add_containers(self, first: Container, ids: Sequence[str]) -> None:
        request = first.request
        application = request.application
        self.containers[application.spec.user] += len(ids)
        if request.launch is None and request.options in self._uncharged_options:
            return
        if size := _count_stored_text(first):
            self._charge_text(application, ids, size)
        elif request.launch is None:
            if len(self._uncharged_options) >= _MAX_CACHED_OPTIONS:
                self._uncharged_options.clear()
            self._uncharged_options.add(request.options)

    def remove_containers(self, application: Application, ids: Sequence[str]) -> None:
        self.containers[application.spec.user] -= len(ids)
        if self._text_bytes_by_id:
            self._refund_text(application, ids)

    def remove_application(self, application: Application) -> None:
        user = application.spec.user
        if self._text_bytes_by_id:
            self._refund_text(application, (application.id,))
        self.applications[user] -= 1
        if not self.applications[user]:
            del self.applications[user], self.containers[user], self.text_bytes[user]

    def _charge_text(self, application: Application, ids: Sequence[str], size: int) -> None:
        self._text_bytes_by_id.update(dict.fromkeys(ids, size))
        self.text_bytes[application.spec.user] += size * len(ids)

    def _refund_text(self, application: Application, ids: Sequence[str]) -> None:
        self.text_bytes[application.spec.user] -= sum(
            self._text_bytes_by_id.pop(id, 0) for id in ids
        )


def count_application_text(name: str | None, tags: Mapping[str, str]) -> int:
    """Return the bytes of an application's name and tags beyond `FREE_TEXT_BYTES`."""
    return _count_excess_bytes([name or "", *tags, *tags.values()]) if name or tags else 0


def count_container_text(options: SchedulingOptions, launch: Sequence[str]) -> int:
    """Return the bytes of one container's constraints and command beyond `FREE_TEXT_BYTES`.

    They count for each container, since each is listed with all that it requested.
    """
    constraints = options.constraints
    if not (launch or constraints.has_filters):
        return 0
    strings = list(launch)
    for requirements in (constraints.selector, *constraints.affinity):
        for requirement in requirements:
            strings += requirement.key, *requirement.values
    for toleration in constraints.tolerations:
        strings += toleration.key, toleration.value
    return _count_excess_bytes(strings)


def _count_stored_text(container: Container) -> int:
    request, launch = container.request, container.request.launch
    return count_container_text(
        request.options, (*launch.command, launch.cwd or "") if launch else ()
    )


def _count_excess_bytes(strings: list[str]) -> int:
    return max(
        0, len("".join(strings).encode()) + _STRING_OVERHEAD_BYTES * len(strings) - FREE_TEXT_BYTES
    )
