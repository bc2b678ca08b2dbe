"""A low-priority subprocess that exchanges pickled messages, and exits with its parent."""

import asyncio
import os
import pickle
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ..common import subprocess_main
from ..common.framing import encode_frame, read_frame, read_frames
from ..common.gc_tuning import GcProfile, configure_gc
from ..common.log_config import start_logging

# A third of the service's CPU weight. With less, a busy machine would starve queries.
_NICENESS = 5


class ChildChannel:
    """The parent's handle on a subprocess and its pipes."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout

    @classmethod
    async def start(cls, module: str) -> "ChildChannel":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", subprocess_main.__name__, module),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=1 << 20,
            # NumPy would start a busy-waiting thread per core, which no report needs.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        return cls(process)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def send_message(self, message: object) -> None:
        if not self._input.is_closing():
            self._input.write(encode_frame(pickle.dumps(message)))

    async def receive_message(self) -> Any:
        """Return the next message. Raises `EOFError` if the subprocess has exited."""
        return pickle.loads(await read_frame(self._output))

    async def stop(self) -> None:
        self._input.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.communicate()


class ParentChannel:
    """The subprocess's connection to its parent. Received messages are put in `inbox`."""

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read_messages, args=(loop,), daemon=True).start()

    def send_message(self, message: object) -> None:
        try:
            sys.stdout.buffer.write(encode_frame(pickle.dumps(message)))
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            os._exit(0)

    def _read_messages(self, loop: asyncio.AbstractEventLoop) -> None:
        # Any exit of the parent closes the pipe. This thread notices even if the loop is busy.
        try:
            for payload in read_frames(sys.stdin.buffer):
                loop.call_soon_threadsafe(self.inbox.put_nowait, pickle.loads(payload))
        finally:
            os._exit(0)


def run_child(main: Callable[[ParentChannel], Awaitable[None]]) -> None:
    """Run `main` as the entry point of a subprocess that `ChildChannel.start` created."""

    async def start() -> None:
        await main(ParentChannel())
        os._exit(0)

    os.nice(_NICENESS)
    start_logging()
    configure_gc(GcProfile.REPLAY, freeze=True)
    asyncio.run(start())
