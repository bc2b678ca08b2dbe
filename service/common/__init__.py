"""Utilities shared by the service, the agent and the CLI.

`backoff`, `framing`, `gc_tuning`, `log_config`, `paths` and `subprocess_main` are independent of
each other. `request_validation` decodes HTTP input, using the type inspection in `yaml`.
"""
