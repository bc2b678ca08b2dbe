"""The HTTP interface, on aiohttp.

`listener` binds the socket, and `http_server` serves the application that `app` builds from the
route tables in `routes/`. For each request, `routing` authenticates the caller, decodes the
parameters and the body (`body_reader`, `json_limits`), calls the handler with a `RequestContext`,
and encodes the result (`responses`). `openapi` describes the same tables.

Lists use `pagination`. Long polls and streams use `commit_notifier` and `streaming_response`;
`streams/` serves server-sent events, and `agents/` serves the agents' WebSockets.
"""
