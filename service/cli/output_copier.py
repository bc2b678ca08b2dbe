"""Copies the output of an application's containers to this process's streams."""

import secrets
import threading
import time
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue

from ..client import Client
from ..wire.errors import ClewError
from ..wire.output import OutputExcerpt
from .log_printer import LogPrinter
from .output import print_stderr

# Seconds that one read waits, with and without a chance of more containers starting.
_SHORT_POLL_TIMEOUT, _LONG_POLL_TIMEOUT = 0.25, 10.0
# Seconds for which a node is unavailable before that is reported. An agent reconnects sooner.
_UNAVAILABLE_NOTICE_DELAY = 5.0
_CONTAINERS_PER_READ = 2000
# A node stops holding output for a reader that has sent no request for 30 s.
_KEEPALIVE_INTERVAL = 10.0


class OutputCopier:
    """Reads each container's output until it is complete. `run` needs a thread of its own."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # With a reader id, a container blocks rather than drop output that is not yet copied.
        self._reader = secrets.token_hex(8)
        self._is_printing = False
        self._offsets: dict[str, int] = {}
        self._printers: dict[str, LogPrinter] = {}
        self._unavailable_since: dict[str, float] = {}
        self._reported_outages: set[str] = set()
        # Containers that have started, or whose lost node is back; then None at the end.
        self.started: SimpleQueue[tuple[str, LogPrinter] | None] = SimpleQueue()
        # For each container that has ended, the seconds to wait for its node to reconnect.
        self.reconnect_timeouts: dict[str, float] = {}
        self.more_may_start = True
        # For each container whose node was not waited for, the offset that was reached.
        self._abandoned_offsets: dict[str, int] = {}
        self._truncated: set[str] = set()
        self._seen: set[str] = set()

    @property
    def incomplete(self) -> set[str]:
        """The containers of whose output a part could not be copied."""
        return self._truncated | self._abandoned_offsets.keys()

    def run(self) -> None:
        finished = threading.Event()
        threading.Thread(target=self._send_keepalives, args=(finished,), daemon=True).start()
        try:
            self._copy_until_ended()
        finally:
            finished.set()

    def _send_keepalives(self, finished: threading.Event) -> None:
        """Stay attached while printing blocks, as it does in `clew run ... | less`."""
        while not finished.wait(_KEEPALIVE_INTERVAL):
            offsets = list(self._offsets.copy().items()) if self._is_printing else []
            for start in range(0, len(offsets), _CONTAINERS_PER_READ):
                batch = dict(offsets[start : start + _CONTAINERS_PER_READ])
                with suppress(ClewError):
                    self._client.read_output(batch, reader=self._reader)

    def _copy_until_ended(self) -> None:
        has_ended = False
        while self._offsets or not has_ended:
            while not (has_ended or (self._offsets and self.started.empty())):
                if (entry := self.started.get()) and self._is_copy_needed(id := entry[0]):
                    self._offsets[id] = self._abandoned_offsets.pop(id, 0)
                    self._printers[id] = entry[1]
                has_ended = entry is None
            if self._offsets:
                self._copy_batch()

    def _is_copy_needed(self, id: str) -> bool:
        is_new = id not in self._seen
        self._seen.add(id)
        return is_new or id in self._abandoned_offsets

    def _copy_batch(self) -> None:
        offsets = dict(islice(self._offsets.items(), _CONTAINERS_PER_READ))
        # Round robin: the containers in this batch move to the end.
        for id in offsets:
            self._offsets[id] = self._offsets.pop(id)
        is_busy = (
            self.more_may_start or self._unavailable_since or len(offsets) < len(self._offsets)
        )
        timeout = _SHORT_POLL_TIMEOUT if is_busy else _LONG_POLL_TIMEOUT
        excerpts = self._client.read_output(offsets, wait=timeout, reader=self._reader)
        self._is_printing = True
        for excerpt in excerpts:
            self._print_excerpt(excerpt)
        self._is_printing = False
        if not self._unavailable_since:
            self._reported_outages.clear()

    def _print_excerpt(self, excerpt: OutputExcerpt) -> None:
        id = excerpt.container
        if excerpt.unavailable:
            if self._should_wait_for_node(excerpt):
                return
            print_stderr(f"clew: some output of {id} may be missing: {excerpt.unavailable}")
            self._abandoned_offsets[id] = self._offsets[id]
            excerpt.complete = True
        if excerpt.dropped or excerpt.removed:
            self._truncated.add(id)
        self._unavailable_since.pop(id, None)
        self._printers[id].print_excerpt(excerpt)
        self._offsets[id] = excerpt.next
        if excerpt.complete:
            del self._offsets[id], self._printers[id]

    def _should_wait_for_node(self, excerpt: OutputExcerpt) -> bool:
        now, reason = time.monotonic(), str(excerpt.unavailable)
        elapsed = now - self._unavailable_since.setdefault(excerpt.container, now)
        if elapsed >= _UNAVAILABLE_NOTICE_DELAY and reason not in self._reported_outages:
            self._reported_outages.add(reason)
            print_stderr(f"clew: waiting for output: {reason}")
        return elapsed < self.reconnect_timeouts.get(excerpt.container, float("inf"))
