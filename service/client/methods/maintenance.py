"""Methods that verify and archive the log."""

import msgspec

from ...wire.maintenance import ArchiveResult, VerificationReport
from ..method_descriptors import MethodGroup, PointInTimeLike, unary_method
from ..session import build_path


class MaintenanceMethods(MethodGroup):
    @unary_method
    async def verify(self, head: str | None = None, *, rebuild: bool = False) -> VerificationReport:
        """Verify the log. `head` is a head hash from an earlier report, which it must contain."""
        query = {"head": head, "rebuild": rebuild}
        route = build_path("log", "verify")
        return await self.session.send("POST", route, VerificationReport, query=query, key=False)

    @unary_method
    async def archive(self, until: PointInTimeLike | None = None) -> ArchiveResult:
        """Compress the commits that end before a position or time, or all of them."""
        route, total = build_path("log", "archive"), ArchiveResult(more=True)
        while total.more:
            step = await self.session.send("POST", route, ArchiveResult, query={"until": until})
            total = msgspec.structs.replace(
                step,
                events=total.events + step.events,
                segments=total.segments + step.segments,
                bytes_before=total.bytes_before + step.bytes_before,
                bytes_after=total.bytes_after + step.bytes_after,
            )
        return total
