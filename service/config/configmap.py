"""Extracts the queue file from a Kubernetes ConfigMap, or from a fragment of one."""

import base64
import gzip
import io
import zlib

from ..common.yaml.loader import Document, load_yaml
from ..wire.admission_limits import Limits
from .parse_context import ParseContext

_TEXT_KEY = "queues.yaml"
_GZIP_KEY = "queues.yaml.gz"


def get_loader_limits(limits: Limits) -> dict[str, int]:
    # Each queue level nests a mapping in a list. The cap of 250 keeps the loader within Python's
    # recursion limit.
    return {"max_bytes": limits.config_bytes, "max_depth": min(2 * limits.queue_depth + 40, 250)}


def extract_queue_file(outer: Document, context: ParseContext) -> Document:
    """Return the queue file embedded in `outer`, or `outer` itself if it is not a ConfigMap."""
    keys = outer.get_keys()
    if "partitions" in keys or {"kind", "data", "binaryData", _TEXT_KEY, _GZIP_KEY}.isdisjoint(
        keys
    ):
        return outer
    sections = [outer]
    if "data" in keys or "binaryData" in keys:
        sections = [outer.get_child("data"), outer.get_child("binaryData")]
    entries = [(key, section.get_child(key)) for section in sections for key in section.get_keys()]
    queue_files = [(key, entry) for key, entry in entries if key in (_TEXT_KEY, _GZIP_KEY)]
    if not queue_files:
        raise outer.make_error(f"the ConfigMap holds neither {_TEXT_KEY} nor {_GZIP_KEY}")
    if len(queue_files) > 1:
        raise queue_files[1][1].make_error("the ConfigMap holds two queue files: keep one")
    for key, entry in entries:
        if key not in (_TEXT_KEY, _GZIP_KEY):
            context.add_warning(
                entry, "has no effect: Clew reads only the queue file of a ConfigMap"
            )
    key, entry = queue_files[0]
    loader_limits = get_loader_limits(context.limits)
    if key == _GZIP_KEY:
        return load_yaml(
            _decompress_entry(entry, context.limits.config_bytes), key, **loader_limits
        )
    return entry.load_embedded(key, **loader_limits)


def _decompress_entry(entry: Document, max_bytes: int) -> bytes:
    """Return at most `max_bytes` + 1 bytes, which is enough for the loader to reject the file."""
    try:
        with gzip.open(io.BytesIO(base64.b64decode(entry.convert_to(str)))) as gzip_file:
            return gzip_file.read(max_bytes + 1)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise entry.make_error(f"not gzip in base64: {error}") from None
