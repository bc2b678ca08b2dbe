"""Parses and validates one partition's queue tree, top-down."""

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...events.queue_config import (
    DEFAULT_PARTITION,
    RECOVERY_QUEUE,
    Acl,
    Limit,
    Policy,
    QueueConfig,
    Quota,
)
from ..common.yaml.loader import Document
from ..wire.errors import InvalidError
from .acl import InheritedAcl, build_inherited_acls, find_redundancy, ignores_wildcard, parse_acl
from .lint import lint_names, lint_properties
from .parse_context import ParseContext
from .properties import PolicyChanges, build_child_policy, parse_choice, read_properties
from .quota_validation import (
    CLUSTER_QUOTAS,
    ResolvedQuotas,
    SubtreeGuarantees,
    resolve_child_quotas,
    sum_subtree_guarantees,
)
from .quotas import read_quota
from .schema import PartitionSection, QueueSection, TemplateSection
from .user_limits import LimitIndex, check_limits, read_limits

_QUEUE_NAME = re.compile(r"[A-Za-z0-9_:#/@-]{1,64}")
_IS_STOPPED_BY_STATE = {"active": False, "running": False, "stopped": True}


def parse_queue_name(text: str) -> str:
    if not _QUEUE_NAME.fullmatch(text):
        raise InvalidError(
            f"{text[:80]!r} is not a queue name: use 1 to 64 letters, digits and _:#/@-"
        )
    return text.lower()


@dataclass(frozen=True)
class _QueueSettings:
    """The settings common to a queue and a child template, before inheritance."""

    config: QueueConfig
    changes: PolicyChanges
    document: Document

    def inherit_from(self, parent: Policy) -> QueueConfig:
        policy = build_child_policy(parent, self.changes, self.document.get_child("properties"))
        return replace(self.config, policy=policy)


@dataclass(frozen=True)
class _InheritedState:
    """The settings and bounds that a queue inherits from its ancestors."""

    path: tuple[str, ...] = ()
    policy: Policy = field(default_factory=Policy)
    quotas: ResolvedQuotas = CLUSTER_QUOTAS
    max_applications: int | None = None
    submitters: tuple[InheritedAcl, ...] = ()
    admins: tuple[InheritedAcl, ...] = ()
    limits: tuple[LimitIndex, ...] = ()
    template: _QueueSettings | None = None


class QueueTreeReader:
    """Builds the root `QueueConfig` of a partition. An omitted root queue is implied."""

    def __init__(
        self, name: str, section: PartitionSection, document: Document, context: ParseContext
    ) -> None:
        self.section = section
        self.document = document
        self.context = context
        self.prefix = "" if name == DEFAULT_PARTITION else f"{name}:"

    def read(self) -> QueueConfig:
        top_queues = self.section.queues
        if not top_queues:
            raise self.document.make_error("a partition needs queues")
        if len(top_queues) == 1 and top_queues[0].convert_to(QueueSection).name.lower() == "root":
            section, document = top_queues[0].convert_to(QueueSection), top_queues[0]
        else:
            section, document = QueueSection(name="root", queues=top_queues), self.document
        if section.resources.max or section.resources.guaranteed:
            raise document.get_child("resources").make_error(
                "root takes no resources: it is the whole cluster"
            )
        return self._read_queue("root", section, document, _InheritedState())[0]

    def _read_queue(
        self, name: str, section: QueueSection, document: Document, inherited: _InheritedState
    ) -> tuple[QueueConfig, SubtreeGuarantees]:
        path = (*inherited.path, name)
        label = self.prefix + ".".join(path)
        document = document.with_label(f"queue {label}")
        leaf = not (section.parent or section.queues) and bool(inherited.path)
        queue = self._read_settings(section, document).inherit_from(inherited.policy)
        _check_max_applications(queue.max_applications, inherited.max_applications, document)
        quotas = resolve_child_quotas(
            inherited.quotas, queue.guaranteed, queue.max, document.get_child("resources")
        )
        with document.get_child("state").locate_errors():
            stopped = parse_choice(section.state, _IS_STOPPED_BY_STATE)
        submit = self._read_acl(
            section.submitacl, inherited.submitters, document.get_child("submitacl")
        )
        admin = self._read_acl(section.adminacl, inherited.admins, document.get_child("adminacl"))
        admins = build_inherited_acls(f"the adminacl of {label}", admin)
        limits, limits_document = self._read_limits(section, document, root=not inherited.path)
        index = check_limits(
            limits, queue.max, queue.max_applications, inherited.limits, limits_document
        )
        template = self._read_template(section, document, leaf) or inherited.template
        child_state = _InheritedState(
            path=path,
            policy=queue.policy,
            quotas=quotas,
            max_applications=queue.max_applications,
            submitters=inherited.submitters
            + build_inherited_acls(f"the submitacl of {label}", submit)
            + admins,
            admins=inherited.admins + admins,
            limits=(*inherited.limits, index) if index else inherited.limits,
            template=template,
        )
        children = self._read_children(section, child_state)
        config = replace(
            queue,
            name=name,
            leaf=leaf,
            stopped=stopped,
            submit_acl=submit,
            admin_acl=admin,
            limits=limits,
            template=template.inherit_from(queue.policy) if template and not leaf else None,
            children=tuple(child for child, _ in children),
        )
        return config, sum_subtree_guarantees(
            quotas, [guarantees for _, guarantees in children], document
        )

    def _read_children(
        self, parent: QueueSection, inherited: _InheritedState
    ) -> list[tuple[QueueConfig, SubtreeGuarantees]]:
        lines: dict[str, int] = {}
        children = []
        for document in parent.queues:
            self.context.count_queue(document)
            if len(inherited.path) > (limit := self.context.limits.queue_depth):
                raise document.make_error(
                    f"nested too deeply: the limit is {limit} levels below root"
                )
            section = document.convert_to(QueueSection)
            with document.get_child("name").locate_errors():
                name = parse_queue_name(section.name)
            if name in lines:
                raise document.get_child("name").make_error(
                    f"{name} is already a queue, on line {lines[name]}"
                )
            if ".".join((*inherited.path, name)) == RECOVERY_QUEUE:
                raise document.get_child("name").make_error(
                    f"{RECOVERY_QUEUE} is reserved for recovered work"
                )
            if (*inherited.path, name) == ("root", "root"):
                self.context.add_warning(
                    document, "this queue is root.root: the top queue has no siblings"
                )
            lines[name] = document.line
            children.append(self._read_queue(name, section, document, inherited))
        return children

    def _read_settings(self, section: TemplateSection, document: Document) -> _QueueSettings:
        resources, context = document.get_child("resources"), self.context
        config = QueueConfig(
            name="",
            guaranteed=read_quota(
                section.resources.guaranteed, resources.get_child("guaranteed"), context
            ),
            max=read_quota(section.resources.max, resources.get_child("max"), context),
            weight=section.weight,
            max_applications=section.maxapplications or None,
        )
        changes = read_properties(section.properties, document.get_child("properties"), context)
        lint_properties(section.properties, document.get_child("properties"), context)
        if (
            changes.get("quota_preemption_delay")
            and not self.section.preemption.quotapreemptionenabled
        ):
            context.add_warning(
                document.get_child("properties", "quota.preemption.delay"),
                "has no effect until the partition sets preemption.quotapreemptionenabled",
            )
        return _QueueSettings(config, changes, document)

    def _read_template(
        self, section: QueueSection, document: Document, leaf: bool
    ) -> _QueueSettings | None:
        if section.childtemplate is None or section.childtemplate == TemplateSection():
            return None
        document = document.get_child("childtemplate")
        template = self._read_settings(section.childtemplate, document)
        guaranteed, maximum = template.config.guaranteed, template.config.max
        if guaranteed and maximum:
            # Percentages are not checked: they depend on the parent in which a leaf is created.
            amounts = Quota(guaranteed.amounts), Quota(maximum.amounts)
            resolve_child_quotas(CLUSTER_QUOTAS, *amounts, document.get_child("resources"))
        if leaf:
            self.context.add_warning(document, "has no effect on a leaf: add parent: true")
        return template

    def _read_acl(
        self, text: str | None, inherited: tuple[InheritedAcl, ...], document: Document
    ) -> Acl:
        if not text:
            return Acl()
        with document.locate_errors():
            acl = parse_acl(text)
        if ignores_wildcard(text, acl):
            self.context.add_warning(document, "'*' means everyone only when it is the whole list")
        else:
            lint_names(acl.users + acl.groups, document, self.context)
        if reason := find_redundancy(acl, inherited):
            self.context.add_warning(document, reason)
        return acl

    def _read_limits(
        self, section: QueueSection, document: Document, *, root: bool
    ) -> tuple[tuple[Limit, ...], Document]:
        """Return the queue's limits and their document. A partition's limits apply to root."""
        queue_limits = read_limits(section.limits, document.get_child("limits"), self.context)
        if not (root and self.section.limits):
            return queue_limits, document.get_child("limits")
        partition_limits = read_limits(
            self.section.limits, self.document.get_child("limits"), self.context
        )
        if queue_limits and queue_limits != partition_limits:
            raise document.get_child("limits").make_error(
                "these differ from the partition's limits: keep one list"
            )
        return partition_limits, self.document.get_child("limits")


def _check_max_applications(
    limit: int | None, parent_limit: int | None, document: Document
) -> None:
    if parent_limit and not limit:
        raise document.make_error(
            f"maxapplications must be set, since the parent sets it to {parent_limit}"
        )
    if parent_limit and limit and limit > parent_limit:
        raise document.get_child("maxapplications").make_error(
            f"{limit} is over the parent's {parent_limit}"
        )
