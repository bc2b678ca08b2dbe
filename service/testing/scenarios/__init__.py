"""Scenario files, and their execution in virtual time or against a real service.

`loader` parses a file into the types of `schema`. `runner` decides which runs a scenario needs, and
`step_executor` performs one run against a `backend`: `simulated_backend`, built on
`virtual_service`, or `process_backend`.

During a run, `command_builder` converts steps to commands, `event_trace` collects the log, and
`expectations` and `names` check `expect` steps. The simulated backend adds the checks of
`state_inspector`, `indexes` and `livelock_guard`. `junit` formats the results.
"""
