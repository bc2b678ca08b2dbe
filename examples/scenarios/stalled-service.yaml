# The service is stalled for twice the node's heartbeat timeout, and for longer than a lease. The
# stall counts toward neither timeout, and the job that ended during it is billed its actual run
# time.
name: A stalled service kills no job
agents:
  - {id: n1, capacity: {cpu: 2}, heartbeat_timeout: 3s}
steps:
  - submit:
      - {id: long, lease: 5s, requests: [{resources: {cpu: 1}, command: [sleep, "60"]}]}
      - {id: short, requests: [{resources: {cpu: 1}, command: [sleep, "2"]}]}
  - expect: {containers: {long/1: running}}
  - stall: {service: 6s}
  - expect:
      containers: {long/1: running, short/1: {reason: completed}}
      events: [{type: node.lost, count: 0}]
