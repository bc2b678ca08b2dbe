"""The changes after which a failed placement may succeed."""

from enum import Enum, auto


class WakeEvent(Enum):
    """What a `NodeFilter` or a `GangPlacer` declares as the end of a cached failure."""

    # A node has had a gain: a container or a reservation has left it, or the node has changed.
    NODE_GAIN = auto()
    # A gain, an allocation or a reservation on any node.
    NODE_CHANGE = auto()
