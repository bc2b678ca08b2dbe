# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: Each node has at most one reservation, which ends with its application (RES-1)
  config: &reservation-config
    partitions:
      - preemption: {enabled: false}
        queues:
          - {name: default, resources: {max: {memory: 200M, vcore: 200}}, properties: {reservation.share: 1}}
  nodes: &fifties
    - {id: n1, capacity: &fifty {memory: 50M, vcore: 50}}
    - {id: n2, capacity: *fifty}
  steps:
    - submit: &six {id: app, requests: [{resources: {memory: 20M, vcore: 20}, count: 6}]}
    - advance: 3s
    - expect: &two-reserved
        nodes: {n1: {containers: {allocated: 2, reserved: 1}}, n2: {containers: {allocated: 2, reserved: 1}}}
        queues: {root.default: {allocated: {memory: 80M}, pending: {memory: 40M}}}
    - cancel: app
    - expect: {cluster: {containers: {}}, queues: {root.default: {allocated: {}, pending: {}}}}

- name: Reserved requests are allocated on a node that becomes available (RES-2)
  config: *reservation-config
  nodes: *fifties
  steps:
    - register: {id: n3, capacity: *fifty}
    - drain: n3
    - submit: *six
    - advance: 3s
    - expect: *two-reserved
    - undrain: n3
    - expect:
        nodes: {n3: {allocated: {memory: 40M}}}
        cluster: {containers: {allocated: 6, reserved: 0, pending: 0}}

- name: Removing a node ends its reservation and its containers (RES-3)
  config: *reservation-config
  nodes: *fifties
  steps:
    - submit: {id: app, requests: [{resources: {memory: 20M, vcore: 20}, count: 6, requeue: false}]}
    - advance: 3s
    - remove: n2
    - expect:
        applications: {app: {containers: {allocated: 2, reserved: 1, pending: 1, lost: 2}}}
        nodes: {n1: {containers: {allocated: 2, reserved: 1}}}

- name: A pinned request bypasses a reservation that it cannot delay (RES-4)
  config: *reservation-config
  nodes: [{id: n1, capacity: {vcore: 10}}, {id: n2, capacity: {vcore: 10}}]
  steps:
    - drain: n2
    - submit: {id: a, requests: [{id: a1, resources: {vcore: 7}}, {id: a2, resources: {vcore: 7}}]}
    - advance: 3s
    - submit: {id: b, requests: [{id: b1, resources: {vcore: 1}, node: n1}]}
    - expect:
        containers: {a1: allocated, b1: {state: allocated, node: n1}, a2: {state: reserved, node: n1}}
        events: [{type: container.preempting, count: 0}]

- name: Only containers that end before the shadow time backfill a reservation
  config: &fifo {partitions: [{queues: [{name: default}]}]}
  nodes: &one [{id: n1, capacity: {cpu: 4}}]
  steps:
    - submit: {requests: [{id: first, resources: {cpu: 2}, max_runtime: 100s}]}
    - submit: {requests: [{id: large, resources: {cpu: 4}}]}
    - advance: 10s
    - submit: {requests: [{id: no-time-limit, resources: {cpu: 1}}]}
    - submit: {requests: [{id: too-long, resources: {cpu: 1}, max_runtime: 91s}]}
    - submit: {requests: [{id: in-time, resources: {cpu: 1}, max_runtime: 90s}]}
    - expect:
        containers:
          in-time: allocated
          too-long: {reason: reserved_for_other}
          no-time-limit: {reason: reserved_for_other}
    - advance: 90s
    - expect:
        containers: {first: {state: released, reason: expired}}
        events: [{type: container.allocated, container: large, at: 100s}]

- name: A container of any run time may use resources that a reservation does not need
  config: *fifo
  nodes: *one
  steps:
    - submit: {requests: [{resources: {cpu: 2}, max_runtime: 100s}]}
    - submit: {requests: [{id: large, resources: {cpu: 3}}]}
    - advance: 10s
    - submit: {id: small, requests: [{resources: {cpu: 1}, count: 2}]}
    - expect: {applications: {small: {containers: {allocated: 1}}}}
    - advance: 90s
    - expect: {containers: {large: allocated}}

- name: A reservation is on the node with the earliest start, and moves when that changes
  config: *fifo
  nodes: &two [{id: n1, capacity: {cpu: 4}}, {id: n2, capacity: {cpu: 4}}]
  steps:
    - submit: {requests: [{resources: {cpu: 4}, node: n1, max_runtime: 100s}]}
    - submit: {requests: [{id: long, resources: {cpu: 2}, node: n2, max_runtime: 500s}]}
    - submit: {requests: [{resources: {cpu: 2}, node: n2, max_runtime: 50s}]}
    - submit: {requests: [{id: large, resources: {cpu: 4}}]}
    - advance: 5s
    - expect: {containers: {large: {state: reserved, node: n1, reservations: 1}}}
    - release: long
    - expect: {containers: {large: {state: reserved, node: n2, reservations: 2}}}
    - advance: 45s
    - expect: {containers: {large: {state: allocated, node: n2}}}

- name: A large request is not starved by a continuous stream of small ones
  config: *fifo
  nodes: *one
  steps:
    - repeat: &stream
        times: 4
        steps: [{submit: {requests: [{resources: {cpu: 1}, max_runtime: 12s}]}}, {advance: 3s}]
    - submit: {requests: [{id: large, resources: {cpu: 4}}]}
    - repeat: *stream
    - expect: {events: [{type: container.allocated, container: large, at: 24s}]}

- name: Reservations are limited to reservation.share of the nodes
  config: {partitions: [{queues: [{name: default, properties: {reservation.share: 0.5}}]}]}
  nodes:
    - {id: n1, capacity: {cpu: 1}}
    - {id: n2, capacity: {cpu: 1}}
    - {id: n3, capacity: {cpu: 1}}
    - {id: n4, capacity: {cpu: 1}}
  steps:
    - submit: {requests: [{resources: {cpu: 1}, count: 8}]}
    - advance: 5s
    - expect: {cluster: {containers: {allocated: 4, reserved: 2, pending: 2}}}

- name: A request that only a limit blocks reserves headroom, and no node
  config: {partitions: [{queues: [{name: capped, resources: {max: {cpu: 3}}}, {name: other}]}]}
  nodes: [{id: n1, capacity: {cpu: 8}}]
  steps:
    - submit: {queue: capped, requests: [{id: first, resources: {cpu: 2}}]}
    - submit: {queue: capped, requests: [{id: large, resources: {cpu: 3}}]}
    - advance: 5s
    - submit: {queue: capped, requests: [{id: sibling, resources: {cpu: 1}}]}
    - submit: {queue: other, requests: [{id: outsider, resources: {cpu: 5}}]}
    - expect:
        containers: {large: reserved, sibling: {reason: reserved_for_other}, outsider: allocated}
        nodes: {n1: {containers: {reserved: 0}}}
    - release: first
    - expect: {containers: {large: allocated}}

- name: A reserved node that no longer matches is allocated to neither a request nor a gang
  nodes: [{id: n1, capacity: {cpu: 2}, labels: &x {zone: x}}]
  steps:
    - submit: {requests: [{resources: {cpu: 2}}]}
    - submit: {id: single, requests: [{resources: {cpu: 1}, node_selector: *x}]}
    - advance: 5s
    - register: {id: n1, capacity: {cpu: 8}}
    - expect: {containers: {single/1: {state: pending, reason: no_matching_node}}}
    - cancel: single
    - register: {id: n1, capacity: {cpu: 2}}
    - submit: {id: gang, requests: [{resources: {cpu: 1}, count: 2, gang: all}]}
    - advance: 5s
    - expect: {containers: {gang/1: reserved}}
    - register: {id: n1, capacity: {cpu: 8}, taints: [{key: broken}]}
    - expect: {containers: {gang/1: {state: pending, reason: no_matching_node}}}

- name: A node whose port is used by a foreign allocation is not reserved
  nodes: [{id: n1, capacity: {cpu: 8}}]
  steps:
    - foreign: {node: n1, key: proxy, resources: {cpu: 1}, ports: [80]}
    - submit: {requests: [{id: web, resources: {cpu: 2}, ports: [80]}]}
    - advance: 5s
    - expect: {containers: {web: {state: pending, reservations: 0}}}
    - remove_foreign: {node: n1, key: proxy}
    - expect: {containers: {web: allocated}}

- name: Headroom is not reserved for a request whose only nodes are drained
  config: {partitions: [{queues: [{name: a, resources: {max: {cpu: 4}}}]}]}
  nodes: [{id: n1, capacity: {cpu: 8}}, {id: n2, capacity: {cpu: 8}, labels: {zone: x}}]
  steps:
    - submit: {queue: a, requests: [{id: first, resources: {cpu: 2}}]}
    - submit: {queue: a, requests: [{id: with-selector, resources: {cpu: 3}, node_selector: {zone: x}}]}
    - advance: 3s
    - expect: {containers: {with-selector: reserved}}
    - drain: n2
    - submit: {queue: a, requests: [{id: other, resources: {cpu: 2}}]}
    - expect: {containers: {with-selector: pending, other: allocated}}

- name: Headroom is not transferred to a new request that fits on no node
  config:
    partitions: [{queues: [{name: a, resources: {max: {cpu: 4}}}]}]
  nodes: [{id: n1, capacity: {cpu: 8}}, {id: n2, capacity: {cpu: 2}}]
  steps:
    - foreign: {node: n2, key: other, resources: {cpu: 2}}
    - submit: {queue: a, requests: [{id: running, resources: {cpu: 3}}, {id: next, resources: {cpu: 2}}]}
    - advance: 5s
    - submit: {queue: a, requests: [{id: infeasible, resources: {cpu: 2}, node: n2, priority: 1, preempts: false}]}
    - expect: {containers: {next: reserved, infeasible: pending}}

- name: Short jobs backfill a reservation that waits for a service, and delay it by one run at most
  nodes: [{id: n1, capacity: {cpu: 16, memory: 64Gi}}]
  steps:
    - submit: &service {requests: [{id: service, resources: {cpu: 1, memory: 4Gi}}]}
    - submit: &large {requests: [{id: large, resources: {cpu: 1, memory: 62Gi}}]}
    - advance: 1m
    - submit: &mixed-runtimes
        requests:
          - {id: short, resources: &small {cpu: 1, memory: 3Gi}, max_runtime: 5m}
          - {id: long, resources: *small, max_runtime: 2h}
          - {id: unbounded, resources: *small}
    - advance: 15m
    - release: service
    - submit: {requests: [{id: late, resources: *small, max_runtime: 5m}]}
    - advance: 10m
    - expect: &backfilled
        containers: {long: {reservations: 1}}
        events:
          - {type: container.allocated, container: short, at: 15m}
          - {type: container.allocated, container: large, at: 20m}
          - {type: container.allocated, count: 3}

- name: Short jobs backfill reserved headroom that waits for a service
  config: {partitions: [{queues: [{name: default, resources: {max: {memory: 64Gi}}}]}]}
  nodes: [{id: n1, capacity: {cpu: 16, memory: 256Gi}}]
  steps:
    - submit: *service
    - submit: *large
    - advance: 1m
    - submit: *mixed-runtimes
    - advance: 15m
    - release: service
    - advance: 10m
    - expect: *backfilled

- name: Short jobs backfill under a maximum while the reserved node waits for a service
  config: {partitions: [{queues: [{name: default, resources: {max: {cpu: 4}}}, {name: other}]}]}
  nodes: *one
  steps:
    - submit: {queue: other, requests: [{resources: {cpu: 1}}]}
    - submit: {requests: [{id: large, resources: {cpu: 4}}]}
    - advance: 15m
    - submit: {requests: [{id: first, resources: {cpu: 2}, max_runtime: 3s}]}
    - submit: {requests: [{id: second, resources: {cpu: 1}, max_runtime: 20s}]}
    - expect: {containers: {large: reserved, first: allocated, second: allocated}}
