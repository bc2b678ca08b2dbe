"""Projections: the state that is derived from the event log by replaying its events.

- `state` defines the in-memory projection, `Cluster`, which the scheduler and the API read.
- `reducers` applies events to it. `reducers.dispatch.apply_record` is the entry point, both for new
  events and for a replay.
- `snapshot` encodes and decodes a `Cluster`. `recovery` rebuilds one from the latest valid snapshot
  and a replay of the later commits.
- `history` is the on-disk projection, which answers queries about finished workloads and past
  events. `summaries` has the flat form of a workload that both projections share, and `idempotency`
  the retention time of stored responses.
- `resource_vector` has the resource arithmetic, and `invariants` checks a state's totals.
"""
