# The log is rolled back without a restore marker, as when a virtual machine is reverted. The
# service detects the rollback because the agent reports a commit that the log lacks.
name: A rewound log is detected from an agent's report
agents:
  - {id: n1, capacity: {cpu: 1}}
steps:
  - backup: disk-image
  - submit: {id: job, requests: [{resources: {cpu: 1}, command: [sleep, "60"]}]}
  - expect: {containers: {job/1: running}}
  - rewind: {backup: disk-image, snapshots: drop}
  - expect:
      events: [{type: service.paused}, {type: container.adopted, application: job}]
  - resume
  - expect: {containers: {job/1: running}}
