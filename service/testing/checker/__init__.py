"""Validates a log against the documented invariants, independently of the production code.

It shares no code with the projections or the scheduler. `checker` applies each record to the
`reference_model`, after `lifecycle`, `preemption` and `policy` have checked it against the
preceding state. `capacity` has their feasibility tests. `executions` separately compares the log
with what the simulated nodes ran.
"""
