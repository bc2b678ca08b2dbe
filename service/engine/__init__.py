"""The engine: the log's single writer, which turns commands into durable commits.

A write follows this path:

- The API passes one of the `commands` to `Engine.enqueue_command`, which adds it to the
  `write_queue`.
- `Engine.process_batch` executes the queued commands and then the scheduler, through the
  `command_processor`. Each emitted event is applied to the in-memory state immediately, by
  `projections.reducers.dispatch.apply_record`.
- `Engine.commit` appends all those events to the log as one commit, with one fsync (group commit),
  and only then notifies listeners and responds to the callers.
- If either step fails, the engine discards the state and replays the log.

`state_reader` is the read side, which delays each read until its state is durable, and `views`
converts state to API responses. `read_replica` serves reads from a log that it does not write.
`heartbeat_monitor` detects lost nodes, and `outage_tracker` extends deadlines after the service's
own stalls. `clock`, `clock_source` and `clock_steps` supply the time.
"""
