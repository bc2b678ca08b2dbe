# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: A pending gang is allocated nothing, and fails at its timeout (GANG-1)
  nodes: [{id: n1, capacity: {memory: 200}}]
  steps:
    - submit:
        id: app
        requests:
          - {resources: {memory: 100}, count: 2, gang: all, gang_timeout: 60s}
          - {resources: {memory: 100}, gang: all, gang_timeout: 60s}
    - restart: {after: 30s}
    - advance: 29s
    - expect: {applications: {app: pending}, cluster: {allocated: {}}}
    - advance: 1s
    - expect:
        applications: {app: failed}
        events: [{type: container.released, reason: expired, count: 3}]

- name: Two gangs are never allocated half of the cluster each
  nodes:
    - {id: n1, capacity: {gpu: 1}}
    - {id: n2, capacity: {gpu: 1}}
    - {id: n3, capacity: {gpu: 1}}
    - {id: n4, capacity: {gpu: 1}}
  steps:
    - submit:
        - {id: g1, requests: [&ranks {resources: {gpu: 1}, count: 4, gang: ranks}]}
        - {id: g2, requests: [*ranks]}
    - advance: 5s
    - expect:
        applications: {g1: {containers: {allocated: 4}}, g2: {containers: {allocated: 0}}}
        containers: {g2/1: {reason: gang_incomplete}}
    - release: g1
    - expect: {applications: {g2: {containers: {allocated: 4}}}}

- name: A gang's reservations block small requests
  config: {partitions: [{queues: [{name: default}]}]}
  nodes: &two [{id: n1, capacity: {cpu: 2}}, {id: n2, capacity: {cpu: 2}}]
  steps:
    - submit: {requests: [{resources: {cpu: 1}, max_runtime: 1m}]}
    - submit: {id: gang, requests: [{resources: {cpu: 2}, count: 2, gang: all}]}
    - advance: 5s
    - submit: {requests: [{id: small, resources: {cpu: 1}}]}
    - expect: {containers: {small: {reason: reserved_for_other}}}
    - advance: 55s
    - expect: {applications: {gang: {containers: {allocated: 2}}}}

- name: A gang is preempted and reallocated atomically
  config: &guaranteed
    partitions:
      - queues:
          - name: root
            properties: {preemption.delay: 0s, preemption.grace: 1s}
            queues: [{name: a}, {name: b, resources: {guaranteed: {cpu: 4}}}]
  nodes: *two
  steps:
    - submit: {id: gang, queue: a, requests: [{resources: {cpu: 1}, count: 4, gang: all}]}
    - submit: {id: single, queue: b, requests: [{resources: {cpu: 1}}]}
    - advance: 5s
    - expect: {applications: {gang: {containers: {preempted: 4, allocated: 0}}, single: running}}
    - release: single
    - expect: {applications: {gang: {containers: {allocated: 4}}}}

- name: A gang preempts for all of its members or for none
  config: *guaranteed
  nodes: *two
  steps:
    - submit: {id: a, queue: a, requests: [{resources: {cpu: 2}}, {id: urgent, resources: {cpu: 2}, priority: 9}]}
    - submit: {id: gang, queue: b, requests: [{resources: {cpu: 1}, count: 3, gang: all}]}
    - advance: 1m
    - expect: {events: [{type: container.preempting, count: 0}]}
    - release: urgent
    - advance: 5s
    - expect: {applications: {gang: {containers: {allocated: 3}}}}

- name: Cancelling a gang does not wait for an unresponsive node, whose late report is ignored
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true}, {id: n2, capacity: {cpu: 4}, confirms: true}]
  steps:
    - submit: {id: g, requests: [{resources: {cpu: 4}, count: 2, gang: all}]}
    - {start: g/1, as: {node: n1}}
    - cancel: g
    - submit: {requests: [{id: h, resources: {cpu: 4}}]}
    - {release: g/1, as: {node: n1}}
    - expect: {containers: {h: {state: allocated, node: n1}, g/2: stopping}}
    - {start: g/2, as: {node: n2}}
    - expect: {containers: {g/2: stopping}}
    - {release: g/2, as: {node: n2}}
    - expect: {applications: {g: cancelled}}

- name: Heterogeneous members are placed in an order that is independent of the nodes at submission
  nodes: [{id: n1, capacity: {}}, {id: n2, capacity: {cpu: 4, memory: 4}, labels: {zone: x}}]
  steps:
    - submit:
        id: app
        requests:
          - {resources: {cpu: 3}, gang: all, node_selector: {zone: x}}
          - {resources: {cpu: 1, memory: 4}, count: 4, gang: all}
    - register: {id: n1, capacity: {cpu: 8, memory: 16}, labels: {zone: x}}
    - expect: {applications: {app: running}}

- name: A preempting gang is allocated as soon as it fits on one of its nodes
  config: *guaranteed
  nodes: [{id: n1, capacity: {cpu: 2}}, {id: n2, capacity: {cpu: 4}}]
  steps:
    - submit: {queue: a, requests: [{id: urgent, resources: {cpu: 2}, node: n2, priority: 9}]}
    - submit: {id: a, queue: a, requests: [{resources: {cpu: 2}, count: 2}]}
    - submit: {id: gang, queue: b, requests: [{resources: {cpu: 2}, count: 2, gang: all}]}
    - release: [urgent, a/2]
    - expect: {containers: {gang/1: {node: n2}, gang/2: {state: allocated, node: n2}, a/1: allocated}}

- name: A heterogeneous gang reserves as soon as other allocations make a placement possible
  config: {partitions: [{queues: [{name: a, resources: {guaranteed: {cpu: 6}}}, {name: b}]}]}
  nodes: [{id: n1, capacity: {cpu: 4, memory: 16}}, {id: n2, capacity: {cpu: 4, memory: 8}}]
  steps:
    - submit: {id: wide, queue: a, requests: [{resources: {cpu: 3}, count: 3}]}
    - submit: {id: narrow, queue: a, requests: [{resources: {cpu: 1}, count: 5}]}
    - submit:
        id: gang
        queue: b
        requests:
          - {resources: {cpu: 4}, gang: all}
          - {resources: {cpu: 0.5, memory: 4}, count: 3, gang: all}
    - submit: {id: later, queue: b, requests: [{resources: {cpu: 1}, count: 3}]}
    - advance: 300s
    - release: [wide/1, wide/2, narrow/1, narrow/2]
    - expect: {containers: {gang/1: reserved, later/3: pending}}

- name: A late member that is pinned to a node does not preempt its own gang
  nodes: [{id: n1, capacity: {cpu: 2}}]
  steps:
    - submit: {id: app, requests: [{id: early, resources: {cpu: 2}, gang: all}]}
    - request: {application: app, requests: [{id: late, resources: {cpu: 1}, gang: all, node: n1}]}
    - advance: 60s
    - expect: {containers: {early: allocated, late: reserved}}
