# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: Sibling queues share equally (ORD-1)
  config: {partitions: [{queues: [{name: leaf1}, {name: leaf2}]}]}
  steps:
    - submit: {id: one, queue: leaf1, requests: [&twenty {resources: {memory: 10M, vcore: 1}, count: 20}]}
    - submit: {id: two, queue: leaf2, requests: [*twenty]}
    - register: &nodes [{id: n1, capacity: &size {memory: 100M, vcore: 20}}, {id: n2, capacity: *size}]
    - expect: &even
        applications: {one: {containers: &half {allocated: 10, pending: 10}}, two: {containers: *half}}

- name: Applications in a fair leaf share equally (ORD-2)
  config: {partitions: [{queues: [{name: default, properties: {application.sort.policy: fair}}]}]}
  steps:
    - submit: {id: one, requests: [*twenty]}
    - submit: {id: two, requests: [*twenty]}
    - register: *nodes
    - expect: *even

- name: Guarantees are satisfied first, and the remainder is divided by weight
  config:
    partitions:
      - queues: [{name: sure, resources: {guaranteed: {cpu: 6}}}, {name: heavy, weight: 3}, {name: light}]
  steps:
    - submit: {queue: light, requests: [&ten {resources: {cpu: 1}, count: 10}]}
    - submit: {queue: heavy, requests: [*ten]}
    - submit: {queue: sure, requests: [{resources: {cpu: 1}, count: 6}]}
    - register: {id: n1, capacity: {cpu: 14}}
    - expect:
        queues: {root.sure: {allocated: {cpu: 6}}, root.heavy: {allocated: {cpu: 6}}, root.light: {allocated: {cpu: 2}}}

- name: One user's large batch does not starve another user under fair-share
  nodes: [{id: n1, capacity: {cpu: 2}}]
  steps:
    - {submit: {requests: [{resources: {cpu: 1}, count: 100, max_runtime: 1m}]}, as: sue}
    - advance: 30s
    - {submit: {requests: [{id: single, resources: {cpu: 1}}]}, as: bob}
    - advance: 30s
    - expect: {containers: {single: allocated}}

- name: Under short-first a short job is allocated before a long one
  config: {partitions: [{queues: [{name: default, properties: {application.sort.policy: short-first}}]}]}
  nodes: [{id: n1, capacity: {cpu: 2}}]
  steps:
    - submit: {requests: [{resources: {cpu: 2}, max_runtime: 1m}]}
    - submit: {requests: [{id: long, resources: {cpu: 2}, max_runtime: 10h}]}
    - advance: 10s
    - submit: {requests: [{id: short, resources: {cpu: 2}, max_runtime: 1m}]}
    - advance: 2m
    - expect:
        events:
          - {type: container.allocated, container: short, at: 1m}
          - {type: container.allocated, container: long, at: 2m}

- name: CPUs are spread and GPUs are bin-packed, unless the queue file sets a node order
  nodes: [{id: n1, capacity: &gpus {cpu: 8, gpu: 2}}, {id: n2, capacity: *gpus}]
  steps:
    - submit: {id: cores, requests: [{resources: {cpu: 1}, count: 2}]}
    - submit: {id: halves, requests: [{resources: {gpu: 0.5}, count: 2}]}
    - expect:
        containers:
          cores/1: {node: n1}
          cores/2: {node: n2}
          halves/1: {node: n1, devices: [0]}
          halves/2: {node: n1, devices: [0]}

- name: Requests without GPUs fill the nodes without GPUs first
  nodes:
    - {id: gpu-1, capacity: {cpu: 8, gpu: 4}}
    - {id: gpu-2, capacity: {cpu: 8, gpu: 4}}
    - {id: plain, capacity: {cpu: 8}}
  steps:
    - submit: {requests: [{resources: {cpu: 1}, count: 8}]}
    - expect: {nodes: {plain: {allocated: {cpu: 8}}}}
    - submit: {requests: [{resources: {cpu: 1}, count: 2}]}
    - expect: {nodes: {gpu-1: {allocated: {cpu: 1}}, gpu-2: {allocated: {cpu: 1}}}}

- name: After starvation.timeout a user with high usage is served first, for exactly two jobs
  config:
    partitions:
      - queues:
          - name: default
            submitacl: "*"
            properties: {application.sort.policy: fair-share, starvation.timeout: 1h, reservation.delay: 1d}
  nodes: [{id: n1, capacity: {cpu: 4}}]
  steps:
    - {submit: {id: earlier, requests: [{resources: {cpu: 1}, count: 4}]}, as: ann}
    - {submit: {id: heavy, requests: [{resources: {cpu: 1}, count: 8}]}, as: ann}
    - advance: 59m
    - {submit: {id: light, requests: [{resources: {cpu: 1}, count: 8}]}, as: bob}
    - release: earlier/1
    - expect: {applications: {heavy: {containers: {allocated: 0}}, light: {containers: {allocated: 1}}}}
    - advance: 1m
    - release: earlier
    - expect: {applications: {heavy: {containers: {allocated: 2}}, light: {containers: {allocated: 2}}}}
