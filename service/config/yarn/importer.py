"""Converts capacity-scheduler.xml, or YARN's JSON form of it, to a queue file."""

import re
from typing import Any, NamedTuple

import yaml

from ....events.queue_config import DEFAULT_PARTITION
from ...wire.admission_limits import Limits
from ...wire.errors import InvalidError
from ..queue_file import parse_queue_file
from .mappings import QueueMapping, RuleWriter, read_mappings
from .partition import QueueTreeWriter, YamlMapping, drop_empty_values
from .policy import MONITOR_KEY, is_preemption_enabled
from .queues import YarnQueue, collect_node_labels, read_tree
from .settings import YarnSettings
from .unsupported import get_unsupported_reason

_LIMITS = Limits()
_MAX_LABELS = 256
_MAX_RULES = 20_000
_HEADER_COMMENT = "# Imported from the configuration of YARN's capacity scheduler.\n"
_OPEN_ROOT_COMMENT = """\
# An ACL of '*' on root, which is YARN's default, applies to every queue: with submitacl anyone
# may submit, and with adminacl anyone may also cancel and move the work of others.
"""
_NO_PREEMPTION_COMMENT = f"""\
# Preemption is off, as it is in YARN unless {MONITOR_KEY} is set.
"""


class ImportResult(NamedTuple):
    text: str
    # "KEY: reason" for each key that has no equivalent, or only a partial one.
    unmapped: list[str]


def import_capacity_scheduler(data: bytes) -> ImportResult:
    """Convert `data` to a valid queue file, or raise `InvalidError`."""
    settings = YarnSettings(data, _LIMITS.config_bytes)
    root = read_tree(settings, _LIMITS)
    partitions = _build_partitions(settings, root)
    text = _build_header(partitions[0]) + _dump_yaml({"partitions": partitions})
    try:
        parse_queue_file(text)
    except InvalidError as error:
        cause = re.sub(r"^line \d+: ", "", error.detail)
        raise InvalidError(f"the converted queue file is invalid: {cause}") from None
    # Mark the key as used: all capacity modes are supported, whatever its value.
    settings.get_boolean("legacy-queue-mode.enabled")
    if "Dominant" not in settings.get_text("resource-calculator"):
        settings.add_note(
            "resource-calculator", "YARN's default counts memory only; Clew counts all"
        )
    paths = {queue.path for queue in root.iter_subtree()}
    for key in settings.list_unused_keys():
        settings.add_note(key, get_unsupported_reason(key, paths))
    return ImportResult(text, settings.format_notes())


def _build_partitions(settings: YarnSettings, root: YarnQueue) -> list[YamlMapping]:
    mappings = read_mappings(settings)
    preemption = None if is_preemption_enabled(settings) else {"enabled": False}
    labels = collect_node_labels(settings, root)
    if len(labels) > _MAX_LABELS:
        raise InvalidError(f"too many node labels: the limit is {_MAX_LABELS}")
    partitions: list[YamlMapping] = []
    queue_count = 0
    for label in [None, *labels]:
        if not (tree := root.filter_by_label(label) if label else root):
            continue
        queue_count += sum(1 for _ in tree.iter_subtree()) - 1
        if queue_count > _LIMITS.queues:
            raise InvalidError(
                f"too many queues in all partitions: the limit is {_LIMITS.queues:,}"
            )
        partition = {
            "name": label or DEFAULT_PARTITION,
            "preemption": preemption,
            "placementrules": _build_rules(settings, tree, mappings, report_unmapped=not label),
            "queues": [QueueTreeWriter(settings, label).write(tree)],
        }
        partitions.append(drop_empty_values(partition))
    return partitions


def _build_rules(
    settings: YarnSettings, tree: YarnQueue, mappings: list[QueueMapping], *, report_unmapped: bool
) -> list[YamlMapping]:
    writer = RuleWriter(tree)
    rules: list[YamlMapping] = []
    for mapping in mappings:
        result = writer.build_rules(mapping)
        if not isinstance(result, str):
            rules += result
        elif report_unmapped:
            settings.add_note(mapping.key, f"{mapping.source_text} is left out: {result}")
        if len(rules) > _MAX_RULES:
            raise settings.build_error(
                mapping.key, f"needs more than {_MAX_RULES:,} placement rules"
            )
    return [] if rules == [{"name": "provided"}] else rules


def _build_header(partition: YamlMapping) -> str:
    root = partition["queues"][0]
    header = _HEADER_COMMENT
    if "*" in (root.get("submitacl"), root.get("adminacl")):
        header += _OPEN_ROOT_COMMENT
    if "preemption" in partition:
        header += _NO_PREEMPTION_COMMENT
    return header


class _Dumper(yaml.SafeDumper):
    """Indents lists under their keys, and repeats values instead of emitting YAML aliases."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _dump_yaml(content: YamlMapping) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
