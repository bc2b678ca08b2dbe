"""Fault injection and recovery testing.

`scenarios` runs scenario files against a simulated or a real service, `fuzz` generates scenarios
from seeds, `agents` simulates nodes, and `checker` validates the log of every run. `pytest_plugin`
exposes `cluster`, which combines `server_process` and `fault_proxy`, to users' tests.
"""
