"""The service's side of the agent protocol.

`session_manager` keeps one `session` for each connected agent, turns committed state into commands
(`start_command`), and turns status reports into engine commands. `disconnect_monitor` reports
agents that do not reconnect, and `launch_failures` detects nodes to drain. `local` runs an agent
inside the service's process.
"""
