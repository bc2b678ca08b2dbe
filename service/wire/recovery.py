"""What an admin reviews before ending the pause of a restored log."""

from msgspec import Struct

from .responses import TokenInfo


class HeldApplication(Struct):
    """An application with containers that would start on resume."""

    id: str
    name: str | None
    user: str
    queue: str
    submitted_at: str
    containers: int


class ResumeReview(Struct):
    # Null if the service is not paused, or was not before this call. The lists are then empty.
    paused_at: str | None
    applications: list[HeldApplication] = []
    # Tokens that become valid again on resume, although they may have been revoked since the
    # backup.
    tokens: list[TokenInfo] = []
    # Nodes whose agents have not reported since the pause. They may have run pending containers.
    unreported_nodes: list[str] = []
