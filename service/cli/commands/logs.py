"""`clew logs`."""

import codecs
import math
from collections.abc import Mapping
from typing import Annotated

from ...client import Client
from ...wire.errors import GoneError, NotFoundError, UnavailableError
from ...wire.output import OutputExcerpt
from ...wire.responses import ContainerInfo
from ..log_printer import LogPrinter
from ..names import build_unknown_id_error
from ..output import format_json, print_stderr
from ..output_copier import OutputCopier
from ..parameters import Argument, Option
from ..run_outcome import OUTPUT_MISSING_STATUS

# Seconds that --follow waits for a disconnected node: the default heartbeat timeout.
_RECONNECT_TIMEOUT = 300.0


def show_logs(
    client: Client,
    id: Annotated[str, Argument(help="A container, or an application for all of its containers.")],
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep printing until it has ended.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Show a container's standard output and standard error."""
    containers = _list_containers(client, id)
    if follow:
        client.session.retry_for = math.inf
    if follow and containers != [id] and not as_json:
        from ..attach import Attachment

        attachment = Attachment(client, id, prefix=len(containers) > 1, trusted=False)
        attachment.follow_application(after=0)
        raise SystemExit(OUTPUT_MISSING_STATUS if attachment.is_output_missing else 0)
    reader = _LogReader(client, follow=follow, as_json=as_json, prefix=len(containers) > 1)
    printed_ids: set[str] = set()
    while remaining := [container for container in containers if container not in printed_ids]:
        for container in remaining:
            reader.show_output(container)
        printed_ids.update(remaining)
        if follow:
            # A retry or a requeue adds containers to an application.
            containers = _list_containers(client, id)
    raise SystemExit(OUTPUT_MISSING_STATUS if reader.is_output_missing else 0)


class _JsonPrinter(LogPrinter):
    """Prints a container's output as JSON Lines."""

    def __init__(self) -> None:
        super().__init__()
        # A multibyte character may be split between two chunks.
        make_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: make_decoder("replace") for stream in ("stdout", "stderr")}

    def print_excerpt(self, excerpt: OutputExcerpt) -> None:
        records: list[Mapping[str, object]] = []
        if excerpt.dropped or excerpt.removed:
            records.append(
                {"dropped": excerpt.dropped} | ({"removed": True} if excerpt.removed else {})
            )
        texts = [(p.stream, self._decoders[p.stream].decode(p.data)) for p in excerpt.pieces]
        if excerpt.complete:
            texts += [(stream, d.decode(b"", final=True)) for stream, d in self._decoders.items()]
        records += ({"stream": stream, "text": text} for stream, text in texts if text)
        for record in records:
            print(format_json({"container": excerpt.container, **record}), flush=True)


class _LogReader:
    """Prints the output of containers sequentially, or the reason why it is unavailable."""

    def __init__(self, client: Client, *, follow: bool, as_json: bool, prefix: bool) -> None:
        self._client, self._follow, self._as_json, self._prefix = client, follow, as_json, prefix
        self._unreachable_nodes: set[str | None] = set()
        self._has_reported_waiting = False
        self.is_output_missing = False

    def show_output(self, id: str) -> None:
        container = self._client.container(id)
        prefix = f"[{id}] " if self._prefix else ""
        printer = _JsonPrinter() if self._as_json else LogPrinter(prefix=prefix, trusted=False)
        if container.started_at is None:
            self._report_not_started(container)
        if self._follow:
            self._follow_output(container, printer)
        elif container.started_at is not None:
            self._copy_output(container, printer)

    def _follow_output(self, container: ContainerInfo, printer: LogPrinter) -> None:
        copier = OutputCopier(self._client)
        copier.more_may_start = False
        copier.reconnect_timeouts[container.id] = 0 if container.ended_at else _RECONNECT_TIMEOUT
        copier.started.put((container.id, printer))
        copier.started.put(None)
        copier.run()
        self.is_output_missing |= bool(copier.incomplete)

    def _copy_output(self, container: ContainerInfo, printer: LogPrinter) -> None:
        try:
            if container.node in self._unreachable_nodes:
                raise UnavailableError(f"node {container.node} is not connected")
            for excerpt in self._client.output(container.id):
                self.is_output_missing |= bool(excerpt.dropped)
                printer.print_excerpt(excerpt)
        except GoneError:
            self.is_output_missing = True
            printer.print_excerpt(OutputExcerpt(container.id, 0, removed=True))
        except UnavailableError as error:
            self.is_output_missing = True
            self._unreachable_nodes.add(container.node)
            print_stderr(f"clew: cannot read the output of {container.id}: {error.detail}")
        printer.print_excerpt(OutputExcerpt(container.id, 0, complete=True))

    def _report_not_started(self, container: ContainerInfo) -> None:
        if container.ended_at:
            cause = container.message or container.reason or container.state
            print_stderr(f"clew: {container.id} has no output, and no start on record: {cause}")
        elif not self._has_reported_waiting:
            self._has_reported_waiting = True
            reason = container.waiting.summary if container.waiting else f"it is {container.state}"
            print_stderr(f"clew: {container.id} has not started: {reason}")


def _list_containers(client: Client, id: str) -> list[str]:
    """Return `[id]` for a container, or the ids of all containers of the application `id`."""
    try:
        return [client.container(id).id]
    except NotFoundError:
        try:
            application = client.application(id)
        except NotFoundError:
            raise build_unknown_id_error(client, id) from None
    event_types = ("container.requested", "container.adopted")
    if ids := [event["container"] for event in client.events(application=id, type=event_types)]:
        return ids
    if application.ended_at:
        raise NotFoundError(f"the log has no containers of application {id}")
    print_stderr(f"clew: application {id} has no containers yet")
    return []
