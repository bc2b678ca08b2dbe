# Each action of release 1.0.0, followed by its effect where that is visible.
nodes: [{id: a, capacity: {cpu: 4, gpu: 1}, heartbeat_timeout: 1m}]
steps:
  - config:
      partitions: [{queues: [{name: root, submitacl: "*", queues: [{name: one}, {name: two}]}]}]
  - token: {user: ann}
  - submit: {id: app, queue: root.one, keep_open: true, lease: 1h}
    as: ann
    key: first
    crash: after-commit
    retry: true
  - request: {application: app, requests: [{id: c1, resources: {cpu: 1}}]}
  - start: c1
  - expect: {containers: {c1: running}}
  - refuse_preemption: c1
  - move: {application: app, queue: root.two}
  - renew: app
  - release: c1
  - adopt: {id: c2, application: app, node: a, resources: {cpu: 1}}
  - expect: {containers: {c1: released, c2: running}, applications: {app: {queue: root.two}}}
  - register: {id: b, capacity: {cpu: 1}}
  - drain: b
  - expect: {nodes: {b: {state: draining}}}
  - undrain: b
  - foreign: {node: b, key: f, resources: {cpu: 1}}
  - expect: {nodes: {b: {state: active, occupied: {cpu: 1}}}}
  - remove_foreign: {node: b, key: f}
  - remove: b
  - device: {node: a, index: 0, healthy: false}
  - expect: {nodes: {b: absent}, events: [{type: foreign.removed}, {type: node.device_changed}]}
  - snapshot: true
  - crash: now
  - restart: {after: 1s}
  - disk: full
  - submit: {id: refused, queue: root.one}
    refused: 503
  - disk: free
  - silence: a
  - repeat: {times: 2, steps: [{advance: 2m}]}
  - expect: {nodes: {a: {state: lost}}}
  - return: {node: a}
  - jump: 1s
  - calm: true
  - cancel: app
  - revoke: ann
  - expect: {applications: {app: cancelled}, events: [{type: token.revoked}]}
