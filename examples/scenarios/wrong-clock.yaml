# The service's clock is a year ahead for one restart, and is then corrected. The job keeps its full
# `max_runtime`, and the checker verifies that it is billed for the 11 minutes that it ran.
name: A clock step expires no time limit
agents:
  - {id: n1, capacity: {cpu: 1}}
steps:
  - submit:
      id: job
      requests: [{resources: {cpu: 1}, max_runtime: 12m, command: [sleep, "660"]}]
  - crash
  - clock: {forward: 365d}
  - restart: {after: 1m}
  - advance: 1m
  - clock: {back: 365d}
  - advance: 10m
  - expect:
      applications: {job: succeeded}
      events: [{type: clock.stepped, count: 2}]
