"""The supervisor: the small process that is the parent of every container on a node.

It outlives the agent, holds no token and has no network connection. It exits when it has neither an
agent nor running containers, and only then does an upgrade replace it. Its messages may therefore
gain fields, but existing tags and field names must never change.

- `__main__` daemonizes, and `loop` is the event loop, which exchanges `messages` with the agent.
- `jobs` manages each container's lifecycle (`job`) and records it in the `journal` (a
  `frame_file`).
- `spawn` starts a process and `processes` finds its descendants. `cgroups` limits resources, or
  else `memory` is polled.
- `capture` copies pipes to `output` files, subject to the reader leases in `backpressure`.
"""
