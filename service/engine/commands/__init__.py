"""The commands: every state change that a caller can request from the engine.

A command validates its input against the state and then emits events, through a `Transaction`.
`transaction` defines both.

- Workloads: `submit`, `applications` and `containers`, with the admission checks in
  `request_admission` and `memory_default`.
- Administration: `nodes`, `config`, `tokens` and `recovery`.
- Agents: `reconciliation` when one connects, and `agents` for its later reports. Both use
  `attempt_matching`, `adoption`, `end_reports` and `corrections`.
"""
