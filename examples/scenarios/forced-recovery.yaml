# Containers that already run, for example under the scheduler that Clew replaces, are never
# rejected. `force` admits their application regardless of the placement rules, and `adopt` records
# them even beyond a limit.
name: Forced recovery and adoption
nodes:
  - {id: n1, capacity: {cpu: 4}}
steps:
  - submit: {id: legacy, queue: root.removed}
    refused: no queue takes it
  - submit: {id: legacy, queue: root.removed, force: true}

  # The reply is lost in a crash, so the same containers are reported twice.
  - adopt:
      - {id: driver, application: legacy, node: n1, resources: {cpu: 2}, master: true}
      - {id: worker, application: legacy, node: n1, resources: {cpu: 4}}
    crash: after-commit
    retry: true
  - expect:
      applications: {legacy: {state: running, queue: root.@recovery@}}
      containers: {driver: {state: running, master: true}}
      nodes: {n1: {allocated: {cpu: 6}, available: {cpu: 0}}}
      events:
        - {type: container.adopted, count: 2}

  # A new request stays pending until resources are available.
  - submit: {id: new-job, requests: [{id: new-worker, resources: {cpu: 1}}]}
  - expect:
      containers: {new-worker: {reason: no_room}}
  - release: worker
  - expect:
      containers: {new-worker: allocated}
