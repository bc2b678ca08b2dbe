# A backup is taken while one job runs and two are pending. Two jobs then finish, and the third is
# cancelled. The restored service starts paused, and recovers the outcomes from the node.
name: A restore runs nothing twice
agents:
  - {id: n1, capacity: {cpu: 1}}
steps:
  - submit:
      - {id: first, requests: [{resources: {cpu: 1}, command: [sleep, "3"]}]}
      - {id: second, requests: [{resources: {cpu: 1}, command: ["true"]}]}
      - {id: cancelled, requests: [{resources: {cpu: 1}, command: ["true"]}]}
  - backup: nightly
  - cancel: cancelled
  - advance: 4s
  - expect: {applications: {first: succeeded, second: succeeded}}

  - restore: nightly
  - expect:
      applications: {first: succeeded, second: succeeded}
      # No node has a record of the cancellation, so this job is pending until the admin's review.
      containers: {cancelled/1: {state: pending, reason: restored}}
  - {submit: {}, as: alice, refused: 503}

  - cancel: cancelled
  - resume
  - expect:
      events: [{type: container.started, application: cancelled, count: 0}]
