# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: The recovery queue accepts only forced applications (REC-1)
  config:
    partitions: [{queues: [{name: root, submitacl: "*", queues: [{name: custom}]}]}]
  steps:
    - {submit: {queue: root.invalid}, refused: 422}
    - expect: {queues: {root.@recovery@: absent}}
    - {submit: {queue: root.invalid, tags: {application.create.force: "true"}}, reply: &recovered {queue: root.@recovery@}}
    - {submit: {queue: root.invalid2, force: true}, reply: *recovered}
    - {submit: {queue: root.@recovery@}, refused: only forced applications}
    - {submit: {queue: root.@recovery@, force: true}, reply: *recovered}
    - submit:
        id: capped
        queue: root.@recovery@
        force: true
        tags: {namespace.resourcequota: '{"resources":{"vcore":{"value":111}}}'}
        requests: [{resources: {cpu: 1}}]
    - {submit: {force: true}, as: sue, refused: 403}
    - register: {id: n1, capacity: {cpu: 1}}
    - expect:
        applications: {capped: running}
        events: [{type: application.submitted, queue: root.@recovery@, count: 4}]

- name: A container is adopted only into an application that exists (REC-3)
  config: &capped
    partitions: [{queues: [{name: a, resources: {max: {memory: 150, vcore: 20}}}]}]
  nodes:
    - {id: n1, capacity: {memory: 100, vcore: 20m}}
    - {id: n2, capacity: {memory: 100, vcore: 20m}}
  steps:
    - {adopt: {id: k1, application: app, node: n1, resources: {memory: 1024, vcore: 1m}}, refused: 404}
    - submit: {id: app, queue: a}
    - adopt: {id: k1, application: app, node: n1, resources: &held {memory: 100, vcore: 1m}}
    - expect:
        nodes: {n1: {allocated: *held}, n2: {allocated: {}}}
        queues: {root.a: {allocated: *held}, root: {allocated: *held}}

- name: Reporting known containers to a restarted scheduler counts nothing twice (REC-4)
  config: *capped
  nodes: [&n1 {id: n1, capacity: {memory: 100, vcore: 20m}}]
  steps:
    - submit: &app
        id: app
        queue: a
        requests: [{id: k1, resources: &small {memory: 10, vcore: 1m}}, {id: k2, resources: *small}]
    - restart
    - register: *n1
    - submit: *app
    - adopt:
        - {id: k1, application: app, node: n1, resources: *small}
        - {id: k2, application: app, node: n1, resources: *small}
    - expect:
        applications: {app: {state: running, containers: {allocated: 2}}}
        queues: {root.a: {allocated: {memory: 20, vcore: 2m}, pending: {}}}

- name: Above a lowered maximum, running containers stay and new requests are pending (REC-6)
  config:
    partitions:
      - preemption: {quotapreemptionenabled: true}
        queues: [{name: leaf, resources: {max: {vcore: 10}}}]
  nodes: &twelves [{id: n1, capacity: {vcore: 12}}, {id: n2, capacity: {vcore: 12}}]
  steps:
    - submit: {id: app, queue: leaf}
    - adopt: &five
        - {id: k1, application: app, node: n1, resources: {vcore: 2}, requeue: false}
        - {id: k2, application: app, node: n1, resources: {vcore: 2}, requeue: false}
        - {id: k3, application: app, node: n1, resources: {vcore: 2}, requeue: false}
        - {id: k4, application: app, node: n1, resources: {vcore: 2}, requeue: false}
        - {id: k5, application: app, node: n1, resources: {vcore: 2}, requeue: false}
    - config:
        partitions:
          - preemption: {quotapreemptionenabled: true}
            queues: [{name: leaf, resources: {max: {vcore: 5}}}]
    - adopt: &grown {id: k1, application: app, node: n1, resources: {vcore: 3}, requeue: false}
    - request: {application: app, requests: [{id: k6, resources: {vcore: 1}}]}
    - advance: 1m
    - expect:
        containers: {k6: {reason: queue_max}}
        applications: {app: {containers: {running: 5, pending: 1}}}
        queues: {root.leaf: {allocated: {vcore: 11}, max: {vcore: 5}}}
        events: [{type: container.preempting, count: 0}]

- name: A lowered maximum preempts after its delay (PRE-6)
  config:
    partitions:
      - preemption: {quotapreemptionenabled: true}
        queues:
          - {name: leaf, resources: {max: {vcore: 10}}, properties: &soon {quota.preemption.delay: 1s, preemption.grace: 1s}}
  nodes: *twelves
  steps:
    - submit: {id: app, queue: leaf}
    - adopt: *five
    - config:
        partitions:
          - preemption: {quotapreemptionenabled: true}
            queues: [{name: leaf, resources: {max: {vcore: 5}}, properties: *soon}]
    - adopt: *grown
    - expect:
        applications: {app: {containers: {running: 5}}}
        queues: {root.leaf: {allocated: {vcore: 11}}}
    - advance: 3s
    - expect:
        containers: {k1: running}
        applications: {app: {containers: {running: 2, preempted: 3}}}
        queues: {root.leaf: {allocated: {vcore: 5}}}

- name: Shrinking a container frees resources, and a resize changes nothing else
  nodes: [{id: n1, capacity: {cpu: 6, gpu: 1}}]
  steps:
    - submit:
        id: app
        requests: [{id: big, resources: {cpu: 4, gpu: 1}}, {resources: {cpu: 1}, count: 2}]
    - request: {application: app, requests: [{id: next, resources: {cpu: 2}}]}
    - {adopt: {id: next, application: app, node: n1, resources: {cpu: 1}}, refused: is not allocated yet}
    - {adopt: {id: big, application: app, node: n1, resources: {cpu: 2}}, refused: another amount of GPU}
    - {adopt: {id: big, application: app, node: n2, resources: &less {cpu: 2, gpu: 1}}, refused: on node n1}
    - {adopt: {id: big, application: other, node: n1, resources: *less}, refused: belongs to application app}
    - adopt: &shrunk {id: big, application: app, node: n1, resources: *less}
    - adopt: *shrunk
    - {adopt: [*shrunk, {id: big, application: app, node: n1, resources: {cpu: 3, gpu: 1}}], refused: given twice}
    - expect:
        containers: {next: allocated}
        nodes: {n1: {allocated: {cpu: 6, gpu: 1}}}
        events: [{type: container.resized, count: 1}]
    - release: next
    - {adopt: {id: next, application: app, node: n1, resources: {cpu: 1}}, refused: has ended}

- name: A foreign allocation is added, resized and removed (FOR-1)
  nodes: [{id: n1, capacity: &whole {memory: 100, vcore: 10m}}]
  steps:
    - foreign: {node: n1, key: f1, resources: {memory: 80, vcore: 5m}}
    - expect: {nodes: {n1: {occupied: {memory: 80, vcore: 5m}, available: {memory: 20, vcore: 5m}}}}
    - foreign: {node: n1, key: f1, resources: {memory: 50, vcore: 10m}}
    - expect:
        nodes: {n1: {occupied: {memory: 50, vcore: 10m}, available: {memory: 50, vcore: 0}, allocated: {}}}
        cluster: {capacity: *whole, allocated: {}}
    - remove_foreign: {node: n1, key: f1}
    - expect: {nodes: {n1: {occupied: {}, available: *whole}}}

- name: A foreign allocation requires a registered node (FOR-2)
  nodes: [{id: n1, capacity: {first: 10}}]
  steps:
    - {foreign: {node: n2, key: f1, resources: {first: 1}}, refused: 404}
    - foreign: {node: n1, key: f1, resources: {first: 1}}
    - expect: {nodes: {n1: {occupied: {first: 1}, available: {first: 9}, allocated: {}, containers: {}}}}

- name: Resizing a foreign allocation replaces all of its resources (FOR-4)
  nodes: [{id: n1, capacity: {first: 100, second: 200}}]
  steps:
    - foreign: {node: n1, key: f1, resources: {first: 10, second: 20}}
    - foreign: {node: n1, key: f1, resources: {first: 15, second: 0}}
    - expect: {nodes: {n1: {occupied: {first: 15, second: 0}, available: {first: 85, second: 200}}}}

- name: A foreign allocation is never a victim, and nothing is preempted if it would still block the request
  config: &guaranteed
    partitions:
      - queues:
          - name: root
            properties: {preemption.delay: 0s, preemption.grace: 0s}
            queues: [{name: a}, {name: b, resources: {guaranteed: {cpu: 3}}}]
  nodes: [{id: n1, capacity: {cpu: 4}}]
  steps:
    - foreign: {node: n1, key: other, resources: {cpu: 2}}
    - submit: {id: a, queue: a, requests: [{resources: {cpu: 1}, count: 2}]}
    - submit: {id: b, queue: b, requests: [{resources: {cpu: 3}}]}
    - advance: 1m
    - expect: {applications: {b: pending}, events: [{type: container.preempting, count: 0}]}

- name: An adopted master is the last victim
  config: *guaranteed
  nodes: [{id: n1, capacity: {cpu: 2}}]
  steps:
    - submit: {id: a, queue: a}
    - adopt:
        - {id: worker, application: a, node: n1, resources: {cpu: 1}}
        - {id: master, application: a, node: n1, resources: {cpu: 1}, master: true}
    - submit: {id: b, queue: b, requests: [{resources: {cpu: 1}}]}
    - expect: {containers: {worker: preempted, master: running}}
