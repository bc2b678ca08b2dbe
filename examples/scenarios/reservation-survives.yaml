# After `reservation.delay`, a large request reserves a node so that small ones cannot starve it.
# Each move of the reservation is counted. The reservation and the count both survive a restart.
name: A reservation and its count survive a crash
config:
  partitions:
    - queues:
        - {name: default, properties: {application.sort.policy: fifo}}
nodes:
  - {id: n1, capacity: {cpu: 4}}
  - {id: n2, capacity: {cpu: 4}}
steps:
  - submit:
      id: small
      requests:
        - {id: s1, resources: {cpu: 3}}
        - {id: s2, resources: {cpu: 3}}
  - submit: {id: large, requests: [{id: whole-node, resources: {cpu: 4}}]}
  - advance: 3s # reservation.delay is 2s
  - expect:
      containers: {whole-node: {state: reserved, node: n1, reservations: 1}}

  - drain: n1
  - expect:
      containers: {whole-node: {state: reserved, node: n2, reservations: 2}}

  - snapshot
  - crash
  - restart
  - expect:
      containers: {whole-node: {state: reserved, node: n2, reservations: 2}}

  # The available CPU on n2 is still reserved, so a later request cannot use it.
  - submit: {id: late, requests: [{id: late-worker, resources: {cpu: 1}}]}
  - expect:
      containers: {late-worker: {reason: reserved_for_other}}
  - release: s2
  - expect:
      containers: {whole-node: {state: allocated, node: n2}}
