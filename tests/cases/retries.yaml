- name: A retry avoids the node on which it failed
  nodes: &two-nodes [{id: bad, capacity: {cpu: 1}}, {id: good, capacity: {cpu: 1}}]
  steps:
    - submit: &job {requests: [{id: task, resources: {cpu: 1}, retries: 3}]}
    - expect: {containers: {task: {node: bad}}}
    - release: &failure {ids: [task], exit_code: 1}
    - expect: {containers: {"task#2": {state: allocated, node: good}}}
    - release: {ids: ["task#2"], exit_code: 1}
    - expect: {containers: {"task#3": allocated}}

- name: A retry waits for a busy node, and leaves the failed node to other requests
  nodes: *two-nodes
  steps:
    - submit: *job
    - submit: &blocker {requests: [{id: blocker, resources: {cpu: 1}}]}
    - release: *failure
    - advance: 10m
    - submit: {requests: [{id: other, resources: {cpu: 1}}]}
    - expect: {containers: {"task#2": {state: reserved, node: good}, other: {node: bad}}}
    - release: blocker
    - expect: {containers: {"task#2": {state: allocated, node: good}}}

- name: A retry returns to the failed node after retry.avoid.timeout
  nodes: *two-nodes
  steps:
    - submit: *job
    - submit: *blocker
    - release: *failure
    - advance: 1h
    - expect: {events: [{type: container.allocated, container: "task#2", node: bad, at: 30m}]}

- name: A retry returns to the failed node as soon as no other node is feasible
  nodes: *two-nodes
  steps:
    - submit: *job
    - submit: *blocker
    - release: *failure
    - drain: good
    - expect: {containers: {"task#2": {state: allocated, node: bad}}}

- name: No member of a retried gang is placed on the node on which one failed
  nodes:
    - {id: n1, capacity: {cpu: 1}}
    - {id: n2, capacity: {cpu: 1}}
    - {id: n3, capacity: {cpu: 1}}
  steps:
    - submit:
        id: gang
        requests: [{resources: {cpu: 1}, count: 2, gang: all, retries: 1, on_member_failure: stop_gang}]
    - expect: {containers: {gang/1: {node: n1}}}
    - release: {ids: [gang/1], exit_code: 1}
    - expect: {applications: {gang: {containers: {allocated: 2}}}, nodes: {n1: {allocated: {}}}}

- name: A missing member gets its released resources, before a reservation and a user with less usage
  nodes: *two-nodes
  steps:
    - submit: &gang
        id: gang
        requests: [{id: first, resources: {cpu: 1}, gang: all, retries: 1}, {resources: {cpu: 1}, gang: all}]
      as: ann
    - advance: 1m
    - {submit: {requests: [{id: other, resources: {cpu: 1}}]}, as: bob}
    - advance: 1m
    - expect: {containers: {other: {state: reserved, node: bad}, first: {node: bad}}}
    - release: &member-failure {ids: [first], exit_code: 1}
    - expect: {containers: {"first#2": {state: allocated, node: bad}, other: reserved}}

- name: A missing member prefers another node that has available resources
  nodes:
    - {id: n1, capacity: {cpu: 1}}
    - {id: n2, capacity: {cpu: 1}}
    - {id: n3, capacity: {cpu: 1}}
  steps:
    - submit: *gang
    - release: *member-failure
    - expect: {containers: {"first#2": {state: allocated, node: n3}}}

- name: A missing member gets the headroom that it released under a maximum
  config: {partitions: [{queues: [{name: default, resources: {max: {cpu: 2}}}]}]}
  nodes: [{id: n1, capacity: {cpu: 8}}]
  steps:
    - submit: *gang
    - submit: {requests: [{id: other, resources: {cpu: 1}}]}
    - advance: 1m
    - release: *member-failure
    - expect: {containers: {"first#2": allocated, other: reserved}}

- name: The member from a removed node takes over a reservation, and accumulates resources there
  nodes: [{id: n1, capacity: {cpu: 2}}, {id: n2, capacity: {cpu: 4}}]
  steps:
    - submit:
        requests:
          - {id: first, resources: {cpu: 2}, gang: all}
          - {resources: {cpu: 2}, gang: all, node: n2}
    - submit: {id: small, requests: [{resources: {cpu: 1}, count: 3}]}
    - advance: 1m
    - remove: n1
    - release: small/1
    - expect: {containers: {"first#2": {state: reserved, node: n2}, small/3: pending}}
    - release: small/2
    - expect: {containers: {"first#2": allocated}}
