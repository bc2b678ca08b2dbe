"""The state that is accumulated while one queue file is parsed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..common.yaml.loader import Document
from ..wire.admission_limits import Limits
from ..wire.errors import InvalidError
from ..wire.quantities import canonicalize_resource_name, check_resource_spelling

MAX_WARNINGS = 30_000


@dataclass
class ParseContext:
    """Collects warnings, and counts queues and resource names against `limits`."""

    limits: Limits
    allow_misspelled_resources: bool = False
    warnings: list[str] = field(default_factory=list)
    queue_count: int = 0
    resources: set[str] = field(default_factory=set)

    def add_warning(self, document: Document, message: str) -> None:
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(document.format_message(message))
        elif len(self.warnings) == MAX_WARNINGS:
            self.warnings.append("further warnings are omitted")

    def count_queue(self, document: Document) -> None:
        self.queue_count += 1
        if self.queue_count > self.limits.queues:
            raise document.make_error(f"too many queues: the limit is {self.limits.queues:,}")

    def read_resource_names(self, document: Document, keys: Iterable[str]) -> dict[str, str]:
        """Validate `keys`, and return a map from canonical resource name to key, sorted by name."""
        names: dict[str, str] = {}
        for key in keys:
            with document.get_child(key).locate_errors():
                name = canonicalize_resource_name(key)
            self._check_spelling(key, document.get_child(key))
            if name in names:
                raise document.get_child(key).make_error(f"{name} is given twice, under two names")
            names[name] = key
            self.resources.add(name)
            if len(self.resources) > (limit := self.limits.resource_names):
                raise document.get_child(key).make_error(
                    f"too many resource names: the limit is {limit}"
                )
        return dict(sorted(names.items()))

    def _check_spelling(self, name: str, document: Document) -> None:
        try:
            check_resource_spelling(name)
        except InvalidError as error:
            if not self.allow_misspelled_resources:
                raise document.make_error(error.detail) from None
            self.add_warning(document, error.detail)
