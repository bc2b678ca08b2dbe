"""Follows an application until it ends: its output, pending reason and container events."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..client import Client
from ..wire.errors import ClewError, GoneError
from ..wire.responses import PublicEvent
from .log_printer import LogPrinter
from .output import print_stderr
from .output_copier import OutputCopier
from .run_outcome import describe_ending

_ENDING_TYPES = ("container.released", "container.preempted", "container.lost")
_CORRECTION_CAUSE = {"kind": "rule", "name": "correction"}
# Seconds until the pending reason is first polled, and between later polls.
_FIRST_POLL_DELAY, _POLL_INTERVAL = 0.3, 2.0
# Seconds to wait for the output of an ended container while its node is disconnected.
_RECONNECT_TIMEOUT = 30.0


class Attachment:
    """Streams an application's output, and records how each container index ended.

    One thread reads events and another copies output. Both report to the main thread through a
    queue. With `prefix`, each output line starts with its container's index. Unless `trusted`,
    control sequences are escaped on a terminal. `quiet` suppresses progress notices.
    """

    def __init__(
        self,
        client: Client,
        application: str,
        *,
        prefix: bool = False,
        trusted: bool = True,
        quiet: bool = False,
    ) -> None:
        self._client, self._application = client, application
        self._prefix, self._trusted, self._quiet = prefix, trusted, quiet
        self._copier = OutputCopier(client)
        # Events, exceptions from the other threads, and callbacks to run on the main thread.
        self._inbox: SimpleQueue[PublicEvent | Exception | Callable[[], object]] = SimpleQueue()
        self._indexes: dict[str, int] = {}
        self._index_count = 0
        # Containers that have been requested and are not allocated, in order.
        self._pending: dict[str, None] = {}
        self._pending_reason: str | None = None
        self._is_copy_finished = False
        # For each index, the event that ended its last attempt.
        self.endings: dict[int, PublicEvent] = {}

    @property
    def is_output_missing(self) -> bool:
        """Whether part of the output of any index's last attempt could not be shown."""
        last_attempts = (event["container"] for event in self.endings.values())
        return not self._copier.incomplete.isdisjoint(last_attempts)

    def cancel(self) -> None:
        """Cancel the application. This is safe in a signal handler."""
        self._inbox.put(lambda: self._client.cancel(self._application))

    def follow_application(self, after: int) -> None:
        """Follow events from position `after` until the application and its output have ended."""
        self._start_thread(lambda: self._read_events(after))
        self._start_thread(self._copy_output)
        next_poll_time = time.monotonic() + _FIRST_POLL_DELAY
        while not self._is_copy_finished:
            with suppress(Empty):
                item = self._inbox.get(timeout=max(0, next_poll_time - time.monotonic()))
                if isinstance(item, Exception):
                    raise item
                if callable(item):
                    item()
                else:
                    self._handle_event(item)
            if time.monotonic() >= next_poll_time:
                self._report_pending_reason()
                next_poll_time = time.monotonic() + _POLL_INTERVAL

    def _start_thread(self, target: Callable[[], None]) -> None:
        def run_target() -> None:
            try:
                target()
            except Exception as error:
                self._inbox.put(error)

        threading.Thread(target=run_target, daemon=True).start()

    def _read_events(self, after: int) -> None:
        try:
            for event in self._client.follow(application=self._application, after=after):
                self._inbox.put(event)
                if event["type"] == "application.ended":
                    return
        except GoneError:
            raise ClewError(
                f"the log was restored from a backup: see `clew logs -f {self._application}`"
            ) from None

    def _copy_output(self) -> None:
        self._copier.run()
        self._inbox.put(self._finish_copy)

    def _finish_copy(self) -> None:
        self._is_copy_finished = True

    def _handle_event(self, event: PublicEvent) -> None:
        event_type, id = event["type"], event.get("container", "")
        if event_type in ("container.requested", "container.adopted"):
            self._add_container(id, event.get("replaces"))
        elif event_type == "container.deallocated":
            self._pending[id] = None
        if event_type in ("container.allocated", "container.adopted", *_ENDING_TYPES):
            self._pending.pop(id, None)
        if event_type in ("container.started", "container.adopted"):
            self._handle_start(id, event["node"])
        elif event_type == "container.preempting":
            preemptor = f" for {event['by']}" if "by" in event else ""
            self._print_notice(f"{id} is being preempted{preemptor}")
        elif event_type == "container.corrected" and "reason" in event:
            self._handle_correction(id, event)
        elif event_type == "container.released" and event["cause"] == _CORRECTION_CAUSE:
            # The corrected attempt, not this retry that never started, decides the outcome.
            self._print_notice(f"{id} is withdrawn")
        elif event_type in _ENDING_TYPES:
            self._handle_ending(id, event)
        elif event_type == "application.ended":
            self._copier.started.put(None)

    def _add_container(self, id: str, replaces: str | None) -> None:
        self._pending[id] = None
        if replaces:
            self._indexes[id] = self._indexes[replaces]
            self._print_notice(f"{replaces} is queued again, as {id}")
        else:
            self._indexes[id] = self._index_count
            self._index_count += 1

    def _handle_start(self, id: str, node: str) -> None:
        self._start_copy(id)
        if self._pending_reason and self._index_count == 1:
            self._pending_reason = None
            self._print_notice(f"started on {node}")

    def _start_copy(self, id: str) -> None:
        has_peers = self._index_count > 1
        prefix = f"[{self._indexes[id]}] " if self._prefix else ""
        self._copier.more_may_start = has_peers
        printer = LogPrinter(prefix=prefix, line_buffered=has_peers, trusted=self._trusted)
        self._copier.started.put((id, printer))

    def _handle_correction(self, id: str, event: PublicEvent) -> None:
        """Record the real outcome and copy the output of a lost container whose node is back."""
        print_stderr(
            f"clew: {event['node']} is back, and reports that {id} {describe_ending(event)}"
        )
        if self.endings[self._indexes[id]]["container"] == id:
            self.endings[self._indexes[id]] = event
            self._copier.reconnect_timeouts[id] = _RECONNECT_TIMEOUT
            self._start_copy(id)

    def _handle_ending(self, id: str, event: PublicEvent) -> None:
        self.endings[self._indexes[id]] = event
        is_lost = event["type"] == "container.lost"
        self._copier.reconnect_timeouts[id] = 0 if is_lost else _RECONNECT_TIMEOUT
        if event.get("reason") == "cancelled" and "by" in event:
            self._print_notice(f"{id} was stopped because gang member {event['by']} failed")
        elif "message" in event:
            # The message gives the cause, so the exit status would add nothing.
            print_stderr(
                f"clew: {id} {describe_ending(event | {'exit_code': None})}: {event['message']}"
            )
        elif event.get("reason") in (None, "expired"):
            print_stderr(f"clew: {id} {describe_ending(event)}")

    def _report_pending_reason(self) -> None:
        # While some of several containers run, it is expected that the others wait.
        is_partly_running = len(self._indexes) > len(self._pending) and self._index_count > 1
        if self._quiet or is_partly_running or not self._pending:
            return
        reason = self._client.container(next(iter(self._pending))).waiting
        if reason and reason.code != self._pending_reason:
            self._pending_reason = reason.code
            self._print_notice(f"waiting: {reason.summary}")

    def _print_notice(self, text: str) -> None:
        if not self._quiet:
            print_stderr(f"clew: {text}")
