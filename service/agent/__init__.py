"""The node agent, which runs containers as local processes (like a kubelet or slurmd).

A node runs two processes. The agent holds the token and the connection to the service. The
supervisor (`supervisor/`) is the parent of all containers, so they survive an agent restart.

- `agent` registers the node and runs the reconnect loop over a WebSocket from `connection`.
- `session` serves one connection: it passes the service's commands through `supervisor_client` and
  reports starts and exits. `task_group` holds its tasks.
- `protocol` is the recovery state machine, without I/O. `state_file` persists it.
- `launch` builds a container's identity and environment, and `gpus` assigns its devices.
- `log_store` reads and prunes container output.
- `resource_discovery`, `data_directory` and `disk` inspect and prepare the machine.
"""
