"""Builds one partition of the queue file: the default partition, or that of one node label."""

from typing import Any, NamedTuple

from .capacities import (
    QueueShare,
    compute_sibling_shares,
    read_capacities,
    read_quota_yaml,
    simplify_number,
    to_queue_weight,
)
from .policy import (
    KeyResolver,
    Properties,
    read_acl,
    read_cluster_properties,
    read_inherited_properties,
    read_leaf_properties,
)
from .queues import LABELS_KEY, YarnQueue
from .settings import YarnSettings

YamlMapping = dict[str, Any]

_MAX_PARALLEL_KEY = "max-parallel-apps"
_UNLIMITED = 2**31 - 1
_PER_LABEL_KEYS = ("capacity", "maximum-capacity")
# A property with its default value is omitted, unless an ancestor overrides it.
_CLEW_DEFAULTS: Properties = {
    "application.sort.policy": "fifo",
    "preemption.policy": "default",
    "runtime.max": "none",
    "runtime.default": "none",
}


class _InheritedSettings(NamedTuple):
    properties: Properties
    max_applications: int | None = None
    by_priority: bool = False


class QueueTreeWriter:
    """Converts a YARN queue tree to queue-file mappings, for one node label or for none."""

    def __init__(self, settings: YarnSettings, label: str | None) -> None:
        self.settings = settings
        self.label = label

    def write(self, root: YarnQueue) -> YamlMapping:
        for name in _PER_LABEL_KEYS:
            key = self._build_key_resolver("root")(name)
            if self.settings.get_text(key).rstrip("%") not in (
                "",
                "100",
                "100.0",
                "-1",
                "1w",
                "1.0w",
            ):
                self.settings.add_note(key, "root is always the whole cluster")
        entry = self._build_queue(root, QueueShare(), _InheritedSettings(_CLEW_DEFAULTS))
        if limits := self._build_user_limits(entry.get("maxapplications")):
            entry["limits"] = limits
        return entry

    def _build_key_resolver(self, *prefixes: str) -> KeyResolver:
        """Return a function from a setting name to its key under the first prefix that sets it."""

        def resolve_key(name: str) -> str:
            keys = [
                f"{prefix}.{LABELS_KEY}.{self.label}.{name}" for prefix in prefixes if self.label
            ]
            if not (self.label and name in _PER_LABEL_KEYS):
                keys += [f"{prefix}.{name}" for prefix in prefixes]
            return next(filter(self.settings.has_key, keys), keys[0])

        return resolve_key

    def _build_queue(
        self, queue: YarnQueue, share: QueueShare, inherited: _InheritedSettings
    ) -> YamlMapping:
        settings, resolve_key, is_root = (
            self.settings,
            self._build_key_resolver(queue.path),
            queue.path == "root",
        )
        properties = read_cluster_properties(settings) if is_root else {}
        properties |= read_inherited_properties(settings, resolve_key)
        if queue.is_leaf:
            properties |= read_leaf_properties(settings, resolve_key)
        if inherited.by_priority and (priority := settings.get_number(resolve_key("priority"))):
            properties["priority.offset"] = simplify_number(priority)
        child_settings = _InheritedSettings(
            {**inherited.properties, **properties, "priority.offset": 0},
            self._read_max_applications(resolve_key, inherited),
            by_priority=not queue.is_leaf and self._orders_by_priority(resolve_key),
        )
        default_acl = "*" if is_root else ""
        entry = {
            "name": queue.name,
            "parent": queue.auto_creates and not queue.children,
            "state": self._read_state(resolve_key),
            "submitacl": read_acl(settings, resolve_key("acl_submit_applications"), default_acl),
            "adminacl": read_acl(settings, resolve_key("acl_administer_queue"), default_acl),
            "resources": None if is_root else self._build_resources(share.to_yaml(), resolve_key),
            "weight": share.weight != 1 and share.weight,
            "maxapplications": child_settings.max_applications,
            "properties": _drop_inherited(properties, inherited),
            "childtemplate": self._build_template(queue, child_settings)
            if queue.auto_creates
            else None,
            "queues": self._build_children(queue, share, child_settings),
        }
        return drop_empty_values(entry)

    def _build_children(
        self, queue: YarnQueue, share: QueueShare, child_settings: _InheritedSettings
    ) -> list[YamlMapping]:
        keys = [self._build_key_resolver(child.path)("capacity") for child in queue.children]
        shares = compute_sibling_shares(self.settings, keys, share)
        return [
            self._build_queue(*pair, child_settings)
            for pair in zip(queue.children, shares, strict=True)
        ]

    def _build_resources(self, guaranteed: object, resolve_key: KeyResolver) -> YamlMapping:
        maximum = read_quota_yaml(self.settings, resolve_key("maximum-capacity"))
        return drop_empty_values({"guaranteed": guaranteed, "max": maximum != "100%" and maximum})

    def _read_state(self, resolve_key: KeyResolver) -> str | None:
        state = self.settings.get_text(key := resolve_key("state")).upper()
        if state not in ("", "RUNNING", "STOPPED", "DRAINING"):
            raise self.settings.build_error(key, f"{state[:40]!r} is neither RUNNING nor STOPPED")
        return None if state in ("", "RUNNING") else "stopped"

    def _orders_by_priority(self, resolve_key: KeyResolver) -> bool:
        order = self.settings.get_text(key := resolve_key("ordering-policy")).lower()
        if order not in ("", "utilization", "priority-utilization"):
            self.settings.add_note(
                key, "an order for leaves, which has no effect on a parent queue"
            )
        return order == "priority-utilization"

    def _read_max_applications(
        self, resolve_key: KeyResolver, inherited: _InheritedSettings
    ) -> int | None:
        key = resolve_key(_MAX_PARALLEL_KEY)
        limit = self._read_application_limit(
            key if self.settings.has_key(key) else _MAX_PARALLEL_KEY
        )
        return min(filter(None, (limit, inherited.max_applications)), default=None)

    def _read_application_limit(self, key: str) -> int | None:
        count = self.settings.get_number(key)
        if count is not None and count < 1:
            self.settings.add_note(key, "Clew has no limit below one application")
            return 1
        return int(count) if count and count < _UNLIMITED else None

    def _build_user_limits(self, root_limit: int | None) -> list[YamlMapping]:
        default_key = f"user.{_MAX_PARALLEL_KEY}"
        keys = {
            key.removeprefix("user.").removesuffix(f".{_MAX_PARALLEL_KEY}"): key
            for key in self.settings.list_keys()
            if key.startswith("user.")
            and key.endswith(f".{_MAX_PARALLEL_KEY}")
            and key != default_key
        }
        counts = {
            user: self._read_application_limit(key) or _UNLIMITED for user, key in keys.items()
        }
        if count := self._read_application_limit(default_key):
            counts["*"] = count
        return [
            {"users": [user], "maxapplications": min(count, root_limit or count)}
            for user, count in counts.items()
        ]

    def _build_template(self, queue: YarnQueue, child_settings: _InheritedSettings) -> YamlMapping:
        settings, flexible = self.settings, f"{queue.path}.auto-queue-creation-v2"
        properties: Properties = {}
        if queue.auto_creates_flexible:
            resolve_key = self._build_key_resolver(
                f"{flexible}.leaf-template", f"{flexible}.template"
            )
            properties["user.share.factor"] = "none"
            settings.add_note(
                f"{flexible}.enabled",
                "a mapping creates queues here but naming one does not, "
                "and a new queue takes nothing from its siblings' guarantees",
            )
        else:
            resolve_key = self._build_key_resolver(f"{queue.path}.leaf-queue-template")
        properties |= read_inherited_properties(settings, resolve_key) | read_leaf_properties(
            settings, resolve_key
        )
        capacities = read_capacities(settings, resolve_key("capacity")).values()
        weight = next(
            (to_queue_weight(value) for unit, value in capacities if unit == "weight"), None
        )
        guaranteed = None if weight else read_quota_yaml(settings, resolve_key("capacity"))
        template = {
            "resources": self._build_resources(guaranteed, resolve_key),
            "weight": weight != 1 and weight,
            "maxapplications": self._read_max_applications(resolve_key, child_settings),
            "properties": _drop_inherited(properties, child_settings),
        }
        return drop_empty_values(template)


def drop_empty_values(entry: YamlMapping) -> YamlMapping:
    """Return `entry` without the keys whose values are falsy."""
    return {key: value for key, value in entry.items() if value}


def _drop_inherited(properties: Properties, inherited: _InheritedSettings) -> Properties:
    return {
        key: value for key, value in properties.items() if inherited.properties.get(key) != value
    }
