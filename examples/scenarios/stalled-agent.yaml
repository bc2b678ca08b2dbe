# An agent is stalled beyond its heartbeat timeout while its job succeeds. When it reconnects, the
# lost container is corrected to completed, and the pending retry is cancelled.
name: A reconnecting node corrects the outcome of a lost container
agents:
  - {id: n1, capacity: {cpu: 1}, heartbeat_timeout: 3s}
steps:
  - submit: {id: job, requests: [{resources: {cpu: 1}, retries: 1, command: [sleep, "2"]}]}
  - expect: {containers: {job/1: running}}
  - stall: {agent: n1}
  - advance: 4s
  - expect: {containers: {job/1: lost, "job/1#2": pending}}
  - recover: n1
  - expect:
      applications: {job: succeeded}
      events: [{type: container.corrected, container: job/1, reason: completed}]
