"""Runs a workload through the real engine on a virtual clock.

`engine_driver` advances the clock, and `workload_runner` adds the commands and container ends.
`simulate` takes its workload from `traces`. `what_if` takes it from a log, through
`workload_extractor` and `attempts`. Both report `schedule_metrics`.
"""
