# A node that misses its heartbeats is declared lost, but its containers may still be running. When
# it reconnects, these orphans count as `occupied` until they exit.
name: A lost node reconnects with an orphaned container
nodes:
  - {id: n1, capacity: {gpu: 1}, confirms: true, heartbeat_timeout: 3s}
steps:
  - submit: {id: job, requests: [{id: trainer, resources: {gpu: 1}, retries: 1}]}
  - silence: n1
  - advance: 4s
  - expect:
      nodes: {n1: {state: lost}}
      containers: {trainer: lost, trainer#2: pending}

  - return: {node: n1, running: [trainer]}
  - expect:
      nodes: {n1: {state: active, occupied: {gpu: 1}}}
      containers: {trainer#2: {reason: no_room}}

  - return: {node: n1, running: []}
  - expect:
      containers: {trainer#2: {state: allocated, devices: [0]}}
