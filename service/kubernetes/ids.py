"""Clew ids that encode the pod's uid, so that the controller needs no persistent state."""

import hashlib
import os
import re

import msgspec

from .objects import Pod

_canonical_encoder = msgspec.msgpack.Encoder(order="deterministic")


def compute_digest(*values: object) -> str:
    return hashlib.sha256(_canonical_encoder.encode(values)).hexdigest()[:16]


def sanitize_name(text: str) -> str:
    """Truncate `text`, and replace the characters that an id cannot contain."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", text[:63])


def build_foreign_key(pod: Pod) -> str:
    metadata = pod.metadata
    return f"{metadata.namespace}:{metadata.name[:100]}:{metadata.uid}"


def generate_container_id(pod: Pod, spec_hash: str = "adopted") -> str:
    """Return a unique id: a pod may need several containers over time, and ids are never reused."""
    return f"{build_foreign_key(pod)}:{spec_hash}-{os.urandom(3).hex()}"


def generate_application_id(namespace: str, name: str) -> str:
    return f"{namespace}:{sanitize_name(name)}:{os.urandom(5).hex()}"


def parse_pod_uid(id: str) -> str | None:
    """Return the pod uid in a container id or a foreign allocation's key, or None."""
    parts = id.split(":")
    return parts[2] if len(parts) in (3, 4) else None


def parse_spec_hash(id: str) -> str:
    """Return the hash of the spec that the container `id` was requested with."""
    return id.rpartition(":")[2].partition("-")[0]
