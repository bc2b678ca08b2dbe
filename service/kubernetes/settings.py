"""The options of `clew kubernetes` that affect scheduling."""

from msgspec import Struct

from ...events.queue_config import DEFAULT_PARTITION


class ControllerSettings(Struct, frozen=True):
    scheduler_name: str = "clew"
    partition: str = DEFAULT_PARTITION
    # Set only if an admission webhook validates each pod's `user.info` annotation.
    trust_user_info: bool = False
