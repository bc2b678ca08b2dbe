"""Converts YARN's user, master, ordering and preemption settings to queue properties."""

from collections.abc import Callable

from .capacities import simplify_number
from .settings import YarnSettings

Properties = dict[str, object]
# Maps a setting name to its full key for one queue.
KeyResolver = Callable[[str], str]

MONITOR_KEY = "yarn.resourcemanager.scheduler.monitor.enable"

_PREEMPTION_PREFIX = "yarn.resourcemanager.monitor.capacity.preemption."
_MILLISECOND_SETTINGS = {"monitoring_interval": "interval", "max_wait_before_kill": "grace"}
_FRACTION_SETTINGS = {
    "total_preemption_per_round": "round.limit",
    "max_ignored_over_capacity": "deadzone",
    "natural_termination_factor": "damping",
}
_YARN_DEFAULTS = {"user.share.min": "100%", "user.share.factor": 1, "master.share.max": 0.1}


def read_cluster_properties(settings: YarnSettings) -> Properties:
    """Return root's properties: the global settings, with YARN's defaults where Clew has none."""
    properties = _YARN_DEFAULTS | _read_share_properties(settings, lambda name: name)
    for yarn_name, clew_name in _MILLISECOND_SETTINGS.items():
        if (value := settings.get_number(_PREEMPTION_PREFIX + yarn_name)) is not None:
            properties[f"preemption.{clew_name}"] = f"{simplify_number(value / 1000)}s"
    for yarn_name, clew_name in _FRACTION_SETTINGS.items():
        if (value := settings.get_number(_PREEMPTION_PREFIX + yarn_name)) is not None:
            properties[f"preemption.{clew_name}"] = simplify_number(value)
    if settings.get_boolean(_PREEMPTION_PREFIX + "observe_only"):
        properties["preemption.observe"] = True
    if max_priority := settings.get_number("yarn.cluster.max-application-priority"):
        properties["priority.max"] = simplify_number(max_priority)
    return properties


def is_preemption_enabled(settings: YarnSettings) -> bool:
    """Return the value of `MONITOR_KEY`, or else whether the file has any preemption setting.

    `MONITOR_KEY` is usually set in yarn-site.xml, which is not imported.
    """
    if (enabled := settings.get_boolean(MONITOR_KEY)) is not None:
        return enabled
    return any(
        key.endswith(".disable_preemption") or _PREEMPTION_PREFIX in key
        for key in settings.list_keys()
    )


def read_leaf_properties(settings: YarnSettings, resolve_key: KeyResolver) -> Properties:
    """Return the properties for the settings that YARN reads only on leaf queues."""
    properties = _read_share_properties(settings, resolve_key)
    order = settings.get_text(key := resolve_key("ordering-policy")).lower()
    if order in ("fifo", "fair"):
        properties["application.sort.policy"] = order
    elif order:
        settings.add_note(key, f"Clew has no order {order[:80]!r}, so the queue is fifo")
    return properties


def read_inherited_properties(settings: YarnSettings, resolve_key: KeyResolver) -> Properties:
    """Return the properties that child queues inherit in both YARN and Clew."""
    properties: Properties = {}
    if (disabled := settings.get_boolean(resolve_key("disable_preemption"))) is not None:
        properties["preemption.policy"] = "disabled" if disabled else "default"
    maximum = _read_lifetime(settings, resolve_key("maximum-application-lifetime"))
    default = _read_lifetime(settings, resolve_key("default-application-lifetime"))
    if maximum:
        properties["runtime.max"] = maximum
    if default:
        properties["runtime.default"] = default
    return properties


def _read_lifetime(settings: YarnSettings, key: str) -> str | None:
    seconds = settings.get_number(key)
    if seconds is None or seconds < 0:
        return None
    return f"{simplify_number(seconds)}s" if seconds else "none"


def _read_share_properties(settings: YarnSettings, resolve_key: KeyResolver) -> Properties:
    properties: Properties = {}
    if (min_percent := settings.get_number(resolve_key("minimum-user-limit-percent"))) is not None:
        properties["user.share.min"] = f"{simplify_number(min_percent)}%"
    if (factor := settings.get_number(resolve_key("user-limit-factor"))) is not None:
        properties["user.share.factor"] = "none" if factor == -1 else simplify_number(factor)
    if (
        master_share := settings.get_number(resolve_key("maximum-am-resource-percent"))
    ) is not None:
        properties["master.share.max"] = simplify_number(min(master_share, 1))
    return properties


def read_acl(settings: YarnSettings, key: str, default: str = "") -> str:
    """Return the ACL at `key` in Clew's syntax, or "" if it admits nobody.

    YARN splits the text at the first space, and trims each name.
    """
    text = settings.get_raw(key)
    parts = (default if text is None else text).partition(" ")[::2]
    if "*" in (part.strip() for part in parts):
        return "*"
    users, groups = ([name.strip() for name in part.split(",")] for part in parts)
    for group in groups:
        if " " in group:
            settings.add_note(
                key, f"{group[:80]!r} is left out: an ACL cannot hold a name with a space"
            )
    groups = [group for group in groups if " " not in group]
    return " ".join(",".join(filter(None, names)) for names in (users, groups)).rstrip()
