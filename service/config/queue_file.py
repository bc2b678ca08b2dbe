"""Parses the text of a queue file into a validated `ClusterConfig`."""

import re
from typing import NamedTuple

from ...events.queue_config import DEFAULT_PARTITION, ClusterConfig, NodeOrder, PartitionConfig
from ..common.yaml.loader import Document, load_yaml
from ..wire.admission_limits import Limits
from .configmap import extract_queue_file, get_loader_limits
from .parse_context import ParseContext
from .placement_rules import read_rules
from .properties import parse_choice
from .schema import FileSection, NodeSortSection, PartitionSection
from .tree import QueueTreeReader

BUILT_IN_QUEUE_FILE = """\
partitions:
  - name: default
    queues:
      # A grant on root would open every queue that is added later.
      - name: root
        queues:
          - name: default
            submitacl: "*"
            properties:
              application.sort.policy: fair-share
"""

_DEFAULT_LIMITS = Limits()
_PARTITION_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_NODE_ORDERS: dict[str, NodeOrder] = {"fair": "fair", "binpacking": "binpacking"}


class QueueFile(NamedTuple):
    config: ClusterConfig
    # Settings that are valid but ineffective or suspect, each with its line number.
    warnings: list[str]


def parse_queue_file(
    text: str | bytes, limits: Limits = _DEFAULT_LIMITS, *, allow_misspelled_resources: bool = False
) -> QueueFile:
    """Read a queue file, plain or in a ConfigMap. An `InvalidError` names the line and cause.

    With `allow_misspelled_resources`, a name such as `gpus` is only a warning, so that a service
    can restart with a file that an earlier release accepted.
    """
    context = ParseContext(limits, allow_misspelled_resources)
    return _read_document(load_yaml(text, "", **get_loader_limits(limits)), context)


def read_queue_file(part: Document, limits: Limits = _DEFAULT_LIMITS) -> QueueFile:
    """Parse a queue file that is embedded in another document, as a mapping or as text."""
    return _read_document(
        part.load_embedded("the queue file", **get_loader_limits(limits)), ParseContext(limits)
    )


def _read_document(outer: Document, context: ParseContext) -> QueueFile:
    document = extract_queue_file(outer, context)
    if not document.get_keys() or not (entries := document.convert_to(FileSection).partitions):
        raise document.make_error("a queue file needs a list of partitions")
    partitions: dict[str, PartitionConfig] = {}
    for entry in entries:
        partition = _read_partition(entry, context)
        if partition.name in partitions:
            raise entry.get_child("name").make_error(
                f"there is already a partition called {partition.name}"
            )
        partitions[partition.name] = partition
    if DEFAULT_PARTITION not in partitions:
        message = f"none is called {DEFAULT_PARTITION}, so every node and application must name one"
        context.add_warning(document.get_child("partitions"), message)
    return QueueFile(ClusterConfig(tuple(partitions.values())), context.warnings)


def _read_partition(document: Document, context: ParseContext) -> PartitionConfig:
    section = document.convert_to(PartitionSection)
    name = section.name or DEFAULT_PARTITION
    if not _PARTITION_NAME.fullmatch(name):
        raise document.get_child("name").make_error(
            f"{name[:80]!r} is not 1 to 64 letters, digits and ._-"
        )
    name = name.lower()
    document = document.with_label(f"partition {name}")
    if section.usergroupresolver.type:
        context.add_warning(
            document.get_child("usergroupresolver"), "has no effect: groups come from the token"
        )
    root = QueueTreeReader(name, section, document, context).read()
    order, weights = _read_node_sorting(
        section.nodesortpolicy, document.get_child("nodesortpolicy"), context
    )
    return PartitionConfig(
        name=name,
        root=root,
        rules=read_rules(
            section.placementrules, root, document.get_child("placementrules"), context
        ),
        node_order=order,
        resource_weights=weights,
        preemption=section.preemption.enabled,
        quota_preemption=section.preemption.quotapreemptionenabled,
    )


def _read_node_sorting(
    section: NodeSortSection, document: Document, context: ParseContext
) -> tuple[NodeOrder | None, dict[str, float]]:
    with document.get_child("type").locate_errors():
        order = parse_choice(section.type, _NODE_ORDERS) if section.type else None
    keys = context.read_resource_names(
        document.get_child("resourceweights"), section.resourceweights
    )
    weights = {name: section.resourceweights[key] for name, key in keys.items()}
    if weights and not any(weights.values()):
        raise document.get_child("resourceweights").make_error(
            "at least one weight must be more than zero"
        )
    return order, weights
