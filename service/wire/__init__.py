"""Wire types and value parsers that the API, the clients and the agent share.

`requests`, `queries` and `responses` define the main routes' types, and `errors` their errors.
`audit_queries`, `audit_responses`, `maintenance`, `output`, `recovery` and `tickets` define those
of the other routes, and `agent_protocol` the agent's messages. `quantities` and `time_parsing`
parse amounts, durations and times. Struct field names are part of the wire format.
"""
