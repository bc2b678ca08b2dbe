"""Types for reading container output."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .queries import MAX_PAGE_SIZE, Query
from .requests import Id, RequestBody

OutputStream = Literal["stdout", "stderr"]
# For each container: 0, the `next` of its last excerpt, or -N for about its last N bytes.
OutputOffsets = Annotated[
    dict[Id, Annotated[int, Meta(ge=-(2**62), le=2**62)]], Meta(max_length=MAX_PAGE_SIZE)
]
WaitSeconds = Annotated[float, Meta(ge=0, le=30)]


class OutputChunk(Struct, gc=False):
    stream: OutputStream
    data: bytes


class OutputExcerpt(Struct, omit_defaults=True):
    """A contiguous range of one container's output. `next` is the offset after it."""

    container: str
    next: int
    pieces: list[OutputChunk] = []
    # The current end offset of the output.
    written: int = 0
    # About this many bytes before `pieces` were discarded by the output size limit.
    dropped: int = 0
    # The container has ended, and there is no more output.
    complete: bool = False
    # Why the output is temporarily unavailable.
    unavailable: str | None = None
    # Its node has none of its output: that was removed, or could not be stored.
    removed: bool = False


class OutputSpec(RequestBody):
    offsets: OutputOffsets
    # Seconds to wait if there is no new output.
    wait: WaitSeconds = 0
    # A random id that attaches the caller as a reader. Until it has been idle for 30 s, a container
    # blocks rather than discard output after these offsets.
    reader: Id | None = None


class LogsQuery(Query):
    follow: bool = False
    stream: OutputStream | None = None


class WaitQuery(Query):
    timeout: WaitSeconds = 30


def describe_removal(container: str) -> str:
    return f"the output of {container} was removed from its node, or could not be stored there"


def format_gap_notice(excerpt: OutputExcerpt) -> str:
    if excerpt.removed:
        return f"clew: {describe_removal(excerpt.container)}"
    return f"clew: about {excerpt.dropped:,} bytes of output are no longer kept"
