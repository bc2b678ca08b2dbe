"""Admission limits: the sizes above which input is rejected. `serve --limit` sets them by name."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    body_bytes: int = 32 * 2**20
    # Values in one JSON body, at any depth. Only a list of near-empty values approaches it.
    body_values: int = 4_000_000
    config_bytes: int = 4 * 2**20
    queues: int = 10_000
    queue_depth: int = 32
    containers_per_call: int = 200_000
    live_containers: int = 2_000_000
    # Text in one user's live workloads, beyond the first 2 KiB of each application and container.
    live_text_bytes: int = 64 * 2**20
    resource_names: int = 64
    labels: int = 256
    # Nodes that one user's pending requests select, summed over their distinct constraints.
    selected_nodes: int = 250_000
    # Distinct combinations of resources, ports and run time among the members of one gang.
    gang_shapes: int = 64
    devices: int = 1024
    streams: int = 1000
    # Events that one starvation query, for a queue or a user, may replay.
    replayed_events: int = 4_000_000
    # Writes that may wait for the engine before further ones are rejected with a retryable error.
    queued_writes: int = 10_000
