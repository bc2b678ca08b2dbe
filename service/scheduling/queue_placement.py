"""Placement rules, which choose an application's queue, and the queues' access control."""

import re
from collections.abc import Collection, Mapping

import re2
from msgspec import Struct
from msgspec.structs import astuple, replace

from ...events.queue_config import (
    DEFAULT_QUEUE,
    RECOVERY_QUEUE,
    PlacementRule,
    QueueConfig,
    RuleFilter,
)
from ...projections.state.queues import Partition, Queue
from ..wire.admission_limits import Limits

_QUEUE_NAME = re.compile(r"[a-z0-9_:#/@-]{1,64}")


class PlacementInput(Struct, frozen=True, gc=False):
    """What the placement rules and ACLs know about an application."""

    user: str
    groups: tuple[str, ...]
    queue: str | None
    tags: Mapping[str, str]
    force: bool
    # An admin who submits in their own name passes every ACL.
    admin: bool


class PlacementError(Exception):
    """A rule or a queue does not accept the application."""

    def __init__(self, message: str, *, forbidden: bool = False, final: bool = False) -> None:
        super().__init__(message)
        self.is_forbidden = forbidden
        # Whether later rules are skipped.
        self.is_final = final


def may_administer(queue: Queue, user: str, groups: Collection[str]) -> bool:
    return any(
        ancestor.config.admin_acl.allows_user(user, groups) for ancestor in queue.path_to_root
    )


def may_submit(queue: Queue, user: str, groups: Collection[str]) -> bool:
    """Return whether the submit or admin ACL of `queue`, or of an ancestor, grants access."""
    # From root down, because most queue files grant access near root.
    for ancestor in reversed(queue.path_to_root):
        if ancestor.config.submit_acl.allows_user(user, groups):
            return True
    return may_administer(queue, user, groups)


class QueuePlacer:
    """Places the applications of one call. It changes no state, but lists the queues to create."""

    def __init__(self, partition: Partition, limits: Limits) -> None:
        self.partition = partition
        self._limits = limits
        # By path, parents first.
        self.new_queues: dict[str, QueueConfig] = {}
        self._placement_cache: dict[object, str] = {}

    def get_config(self, path: str) -> QueueConfig | None:
        queue = self.partition.queues.get(path)
        return queue.config if queue else self.new_queues.get(path)

    def place_application(
        self, placement_input: PlacementInput, *, require_queue: bool = False
    ) -> str:
        """Return the leaf's path. With `require_queue` it must be the one that was named."""
        user, groups, queue, tags, force, admin = astuple(placement_input)
        # A new queue may change the rules' result, so their count is part of the key.
        cache_key = (user, groups, queue, force, admin, len(self.new_queues), *tags.items())
        path = self._placement_cache.get(cache_key)
        if path is None:
            path = self._placement_cache[cache_key] = self._apply_rules(placement_input)
        if require_queue and queue and not _is_named_by(path, queue):
            raise PlacementError(self._describe_substitution(queue, path, placement_input))
        return path

    def _describe_substitution(self, name: str, path: str, placement_input: PlacementInput) -> str:
        named_path = name.lower() if name.lower().startswith("root.") else f"root.{name.lower()}"
        try:
            self.check_leaf(self._require_existing(named_path), placement_input)
        except PlacementError as error:
            return f"{error}, and the placement rules would send it to {path} instead"
        return f"the placement rules send it to {path}, not to {name}"

    def _apply_rules(self, placement_input: PlacementInput) -> str:
        """Return the first successful rule's leaf, or else the recovery or default queue."""
        errors: list[tuple[str, PlacementError]] = []
        for number, rule in enumerate(self.partition.config.rules, 1):
            try:
                return self.check_leaf(self._resolve_path(rule, placement_input), placement_input)
            except PlacementError as error:
                # The traceback would refer to this frame, and leave a reference cycle for each
                # submission.
                errors.append((f"rule {number} ({rule.name})", error.with_traceback(None)))
                if error.is_final:
                    break
        if placement_input.force:
            if not self.get_config(RECOVERY_QUEUE):
                policy = replace(self.partition.root.policy.get_child_policy(), sort="fifo")
                self.new_queues[RECOVERY_QUEUE] = QueueConfig("@recovery@", policy=policy)
            return RECOVERY_QUEUE
        if placement_input.queue is None and not any(error.is_final for _, error in errors):
            try:
                return self.check_leaf(self._require_existing(DEFAULT_QUEUE), placement_input)
            except PlacementError as error:
                errors.append(("the default queue", error))
        reasons = "; ".join(f"{source}: {error}" for source, error in errors)
        forbidden = any(error.is_forbidden for _, error in errors)
        raise PlacementError(f"no queue takes it: {reasons}", forbidden=forbidden)

    def check_leaf(self, path: str, placement_input: PlacementInput) -> str:
        """Return `path` if that leaf, existing or to be created, accepts the application."""
        if path == RECOVERY_QUEUE:
            raise PlacementError(f"{path} takes only forced applications", forbidden=True)
        nearest = path
        while nearest not in self.partition.queues:
            nearest = nearest.rpartition(".")[0]
        queue = self.partition.queues[nearest]
        if not (
            placement_input.admin or may_submit(queue, placement_input.user, placement_input.groups)
        ):
            raise PlacementError(
                f"no ACL on {nearest} or above it lets user {placement_input.user} submit",
                forbidden=True,
            )
        if queue.state != "active":
            raise PlacementError(f"{nearest} is {queue.state}")
        config = queue.config if nearest == path else self.new_queues.get(path)
        if config is None:
            self.new_queues |= self._get_missing_queues(path, leaf=True)
        elif not config.leaf:
            raise PlacementError(f"{path} is a parent queue, and only leaves take applications")
        # Every application stores the result, so those of an existing queue share its string.
        return queue.path if nearest == path else path

    def _get_missing_queues(self, path: str, *, leaf: bool) -> dict[str, QueueConfig]:
        """Return the queues that must be created for `path` to exist, parents first."""
        parent_path, _, name = path.rpartition(".")
        if not _QUEUE_NAME.fullmatch(name) or path == RECOVERY_QUEUE:
            raise PlacementError(f"{name[:80]!r} cannot be the name of a queue", final=True)
        if path.count(".") >= self._limits.queue_depth:
            raise PlacementError(f"the limit is {self._limits.queue_depth} levels", final=True)
        if len(self.partition.queues) + len(self.new_queues) >= self._limits.queues:
            raise PlacementError(f"the limit is {self._limits.queues} queues", final=True)
        missing = (
            {}
            if self.get_config(parent_path)
            else self._get_missing_queues(parent_path, leaf=False)
        )
        parent = self.get_config(parent_path) or missing[parent_path]
        if parent.leaf:
            raise PlacementError(f"{parent_path} is a leaf, so it cannot have children", final=True)
        if leaf and parent.template:
            return missing | {path: replace(parent.template, name=name)}
        template = None if leaf else parent.template
        config = QueueConfig(name, leaf, policy=parent.policy.get_child_policy(), template=template)
        return missing | {path: config}

    def _resolve_path(self, rule: PlacementRule, placement_input: PlacementInput) -> str:
        """Return the path that `rule` gives, or raise `PlacementError`."""
        if rule.filter and not _passes_filter(rule.filter, placement_input):
            raise PlacementError(f"its filter leaves out user {placement_input.user}")
        name = _get_rule_value(rule, placement_input).lower()
        qualified = name.startswith("root.") or (name == "root" and rule.name != "tag")
        if qualified and rule.name != "user":
            path = name
        else:
            parent = self._resolve_path(rule.parent, placement_input) if rule.parent else "root"
            path = f"{parent}.{name if rule.name == 'fixed' else name.replace('.', '_dot_')}"
        return path if rule.create else self._require_existing(path)

    def _require_existing(self, path: str) -> str:
        if not self.get_config(path):
            raise PlacementError(f"there is no queue {path}")
        return path


def _is_named_by(path: str, name: str) -> bool:
    """Return whether `name` is the path, or its end below the parent that a rule supplies."""
    name = name.lower()
    return path == name or path.endswith((f".{name}", f".{name.replace('.', '_dot_')}"))


def _get_rule_value(rule: PlacementRule, placement_input: PlacementInput) -> str:
    if rule.name == "user":
        return placement_input.user
    if rule.name == "fixed":
        return rule.value
    if rule.name == "provided":
        if not placement_input.queue:
            raise PlacementError("no queue was named")
        return placement_input.queue
    if not (value := get_tag(placement_input.tags, rule.value)):
        raise PlacementError(f"there is no tag {rule.value}")
    return value


def get_tag(tags: Mapping[str, str], key: str) -> str | None:
    """Return the value of the tag `key`, ignoring the key's case."""
    return next((value for name, value in tags.items() if name.lower() == key.lower()), None)


def _passes_filter(rule: RuleFilter, placement_input: PlacementInput) -> bool:
    if not (rule.users or rule.groups or rule.user_pattern or rule.group_pattern):
        return rule.allow
    matches = _matches_name(placement_input.user, rule.users, rule.user_pattern) or any(
        _matches_name(group, rule.groups, rule.group_pattern) for group in placement_input.groups
    )
    return matches == rule.allow


def _matches_name(name: str, names: tuple[str, ...], pattern: str | None) -> bool:
    # RE2 never backtracks, so no name can stall the engine.
    return name in names or bool(pattern and re2.search(pattern, name))
