# After kill -9, running containers keep their allocations and pending containers keep their
# scheduling order. Recovery needs no report from any node.
name: Running allocations survive a crash
nodes:
  - {id: n1, capacity: {cpu: 4, gpu: 2}}
  - {id: n2, capacity: {cpu: 4}}
steps:
  - submit: {id: train, requests: [{id: trainer, resources: {cpu: 4, gpu: 1}}]}
  - submit: {id: web, requests: [{id: server, resources: {cpu: 4}}]}
  - submit: {id: report, requests: [{id: writer, resources: {cpu: 4}}]}
  - start: [trainer, server]

  - crash
  - restart
  - expect:
      containers:
        trainer: {state: running, node: n1, devices: [0]}
        server: {state: running, node: n2}
        writer: {reason: no_room}
      cluster: {allocated: {cpu: 8, gpu: 1}}

  - release: server
  - expect:
      containers: {writer: {state: allocated, node: n2}}
      applications: {web: succeeded}
      events:
        - {type: container.allocated, container: trainer, count: 1}
