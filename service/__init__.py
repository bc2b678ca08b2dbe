"""The service, its clients and its tools, built on `clew.events` and `clew.projections`.

- `server` assembles a service from `storage` (the log and history), `engine` (the single writer)
  and `api` (HTTP). `admin_token` issues its first admin token.
- `scheduling` makes the scheduling decisions, and `config` parses the queue file.
- `wire` defines the requests and responses that the API shares with `client` and `cli`. `dashboard`
  is the web UI.
- `agent` runs containers on a node, and `kubernetes` schedules the pods of a cluster.
- `audit` answers queries about the past, and `maintenance` backs up, verifies and restores.
- `simulation` and `testing` run the engine on workloads and scenarios. `common` has shared
  utilities.
"""
