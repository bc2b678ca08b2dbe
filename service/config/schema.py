"""The queue-file schema. Nested queues and partitions stay `Document`s, and are decoded later."""

from typing import Annotated

from msgspec import Meta, Struct, field

from ..common.yaml.loader import Document

Count = Annotated[int, Meta(ge=0, le=2**53)]
Weight = Annotated[float, Meta(ge=1e-6, le=1e9)]


class _Section(Struct, forbid_unknown_fields=True):
    pass


class ResourcesSection(_Section):
    guaranteed: dict[str, str] | str | None = None
    max: dict[str, str] | str | None = None


class TemplateSection(_Section):
    maxapplications: Count = 0
    properties: dict[str, str] = {}
    resources: ResourcesSection = field(default_factory=ResourcesSection)
    weight: Weight = 1.0


class LimitSection(_Section):
    limit: str = ""
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    maxresources: dict[str, str] = {}
    maxapplications: Count = 0


class QueueSection(TemplateSection, kw_only=True):
    name: str
    parent: bool = False
    state: str = "active"
    submitacl: str | None = None
    adminacl: str | None = None
    childtemplate: TemplateSection | None = None
    limits: tuple[LimitSection, ...] = ()
    queues: tuple[Document, ...] = ()


class FilterSection(_Section):
    type: str = "allow"
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


class RuleSection(_Section):
    name: str
    value: str = ""
    create: bool = False
    filter: FilterSection | None = None
    parent: "RuleSection | None" = None


class PreemptionSection(_Section):
    enabled: bool = True
    quotapreemptionenabled: bool = False


class NodeSortSection(_Section):
    type: str = ""
    resourceweights: dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = {}


class ResolverSection(_Section):
    type: str = ""


class PartitionSection(_Section):
    name: str = ""
    queues: tuple[Document, ...] = ()
    placementrules: tuple[RuleSection, ...] = ()
    limits: tuple[LimitSection, ...] = ()
    preemption: PreemptionSection = field(default_factory=PreemptionSection)
    nodesortpolicy: NodeSortSection = field(default_factory=NodeSortSection)
    usergroupresolver: ResolverSection = field(default_factory=ResolverSection)


class FileSection(_Section):
    partitions: tuple[Document, ...] = ()
    checksum: str = ""
