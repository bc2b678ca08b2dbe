# A foreign allocation, made by another scheduler, counts against its node but not against any
# queue.
name: A foreign allocation survives a crash
nodes:
  - {id: n1, capacity: {cpu: 8}}
steps:
  - foreign: {node: n1, key: monitoring, resources: {cpu: 1}, static: true}
  - foreign: {node: n1, key: other-job, resources: {cpu: 5}}
  - submit: {id: job, requests: [{id: worker, resources: {cpu: 4}}]}

  - crash
  - restart
  - expect:
      containers: {worker: {reason: no_room}}
      nodes: {n1: {occupied: {cpu: 6}, allocated: {}, available: {cpu: 2}}}
      queues: {root: {allocated: {}, pending: {cpu: 4}}}

  # Shrinking the foreign allocation frees enough CPU for the pending container.
  - foreign: {node: n1, key: other-job, resources: {cpu: 3}}
  - expect:
      containers: {worker: allocated}
      nodes: {n1: {occupied: {cpu: 4}, available: {cpu: 0}}}
