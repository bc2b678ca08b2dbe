"""Benchmarks that compare Clew with its targets, with baselines and with peer systems.

`__main__` calls the `main` coroutine of each named module. `harness` starts a real service and
prints results, `workloads` builds its input, and `options` parses the command line. `comparison`
runs a benchmark against another commit, which `installation` installs. `audit_log`,
`mixed_workload`, `peers`, `soak_workload` and `storage_baseline` support the benchmarks that
import them.
"""
