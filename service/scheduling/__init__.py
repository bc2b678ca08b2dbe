"""The scheduler: pure decisions, from the live state and a time to events. It does no IO.

`scheduler.Scheduler` is the entry point. It runs one `partition_scheduler.PartitionScheduler` for
each partition, which makes one decision a step:

- `pending/` orders the waiting work, and yields the next `SchedulingUnit` to check.
- `allocator` checks whether that unit is feasible, and places it on nodes from `nodes/`.
- A blocked unit sleeps in a `wait_queue.WaitQueue` until its blocker changes. `reservations` may
  reserve nodes for it, and other work then backfills around it (`SchedulerNode.admits_request`
  for nodes, `QuotaTracker.get_headroom` for quotas).
- `preemption/` selects victims once nothing else can be done.

Every decision is an event. `event_emitter` applies it to the state, and `index_updater` then
updates the indexes, which are caches: rebuilding them changes no decision.

Commands use `queue_placement` to choose a queue, `lifecycle` to end containers, and `dry_run` and
`pending_reasons` to explain why work would wait.
"""
