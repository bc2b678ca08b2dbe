# Faults that operators of other schedulers have reported, each with the expected outcome.
- name: A drained node keeps its state and its containers across a restart
  nodes: &four [{id: n1, capacity: {cpu: 4}}]
  steps:
    - submit: {id: a, requests: [&whole {resources: {cpu: 4}}]}
    - submit: {id: b, requests: [*whole]}
    - drain: n1
    - restart
    - expect: {nodes: {n1: {state: draining, available: {cpu: 0}}}, applications: {a: running}}
    - undrain: n1
    - expect: {applications: {b: pending}}
    - cancel: a
    - expect: {applications: {b: running}}

- name: Fair-share usage survives a restart
  nodes: *four
  steps:
    - {submit: {id: hour, requests: [*whole]}, as: ann}
    - advance: 1h
    - release: hour
    - snapshot
    - restart
    - {submit: {id: short, requests: [*whole]}, as: ann}
    - {submit: {id: anns, requests: [*whole]}, as: ann}
    - {submit: {id: bobs, requests: [*whole]}, as: bob}
    - advance: 10s
    - release: short
    - expect: {applications: {bobs: running, anns: pending}}

- name: GPU time counts towards fair-share
  nodes: [{id: n1, capacity: {gpu: 8, cpu: 16}}]
  steps:
    - {submit: {id: gpus, requests: [{resources: {gpu: 8, cpu: 1}}]}, as: u1}
    - {submit: {requests: [{resources: {cpu: 1}}]}, as: u2}
    - advance: 59m
    - {submit: {id: first, requests: [{resources: {gpu: 8}}]}, as: u1}
    - advance: 30s
    - {submit: {id: second, requests: [{resources: {gpu: 8}}]}, as: u2}
    - advance: 30s
    - release: gpus
    - expect: {applications: {second: running, first: pending}}

- name: After a long outage every node gets a full timeout
  nodes:
    - {id: n1, capacity: {cpu: 2}, heartbeat_timeout: 30s}
    - {id: n2, capacity: {cpu: 2}, heartbeat_timeout: 30s}
    - {id: n3, capacity: {cpu: 2}, heartbeat_timeout: 30s}
  steps:
    - submit: {id: app, requests: [{resources: {cpu: 1}, count: 3, retries: 3}]}
    - crash
    - silence: n1
    - silence: n2
    - silence: n3
    - restart: {after: 10m}
    - advance: 20s
    - return: {node: n1, running: [app/1]}
    - return: {node: n2, running: [app/2]}
    - advance: 5m
    - expect:
        containers: {app/1: allocated, app/2: allocated, app/3: lost, app/3#2: allocated}
        events:
          - {type: node.lost, node: n3, at: 10m30s}
          - {type: container.requested, count: 4}

- name: A container that is missing from its reconnected node is replaced
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true, heartbeat_timeout: 30s}]
  steps:
    - submit: {id: app, requests: [{resources: {cpu: 1}, count: 2}]}
    - silence: n1
    - advance: 10s
    - return: {node: n1, running: [app/1]}
    - expect: {containers: {app/1: allocated, app/2: lost, app/2#2: allocated}}

- name: A requeued victim does not overtake its preemptor indefinitely
  config:
    partitions:
      - queues:
          - {name: a, resources: {guaranteed: {cpu: 150m}}}
          - {name: b, resources: {guaranteed: {cpu: 150m}}}
          - {name: c}
  nodes: [{id: n1, capacity: {cpu: 300m}}]
  steps:
    - submit: {queue: a, requests: [{resources: {cpu: 250m}}]}
    - submit: {queue: c, requests: [{resources: {cpu: 50m}}]}
    - submit: {queue: a, requests: [{resources: {cpu: 50m}}]}
    - advance: 1h
    - expect: {events: [{type: container.preempting, count: 0}]}
    - submit: {id: b, queue: b, requests: [{resources: {cpu: 50m}}]}
    - advance: 1h
    - expect: {applications: {b: running}, events: [{type: container.preempting, count: 1}]}

- name: Only one container is evicted if one is sufficient
  config: &low-and-high
    partitions: [{queues: [{name: low}, {name: high, resources: {guaranteed: {cpu: 4}}}]}]
  nodes: [{id: n1, capacity: {cpu: 11}}]
  steps:
    - submit: {queue: low, priority: 10, requests: [{resources: {cpu: 1}, count: 11}]}
    - submit: {queue: high, priority: 100, requests: [{id: urgent, resources: {cpu: 1}}]}
    - advance: 10m
    - expect: {events: [{type: container.preempted, count: 1}, {type: container.preempted, by: urgent}]}

- name: A victim that never exits blocks its preemptor for a bounded time
  config: *low-and-high
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true}, {id: n2, capacity: {cpu: 4}, confirms: true}]
  steps:
    - submit: {id: low, queue: low, requests: [{resources: {cpu: 4}, count: 2, requeue: false}]}
    - submit: {queue: high, requests: [{id: h, resources: {cpu: 4}}]}
    - advance: 45s
    - expect: {containers: {low/2: preempting, low/1: allocated}}
    - advance: 40s
    - expect: {containers: {low/1: {state: preempting, by: h}}}
    - {release: {ids: [low/1], signalled: true}, as: {node: n1}}
    - expect:
        containers: {h: {state: allocated, node: n1}, low/2: {state: preempting, overdue: true}}
        nodes: {n2: {available: {cpu: 0}}}

- name: Many infeasible requests cause no head-of-line blocking
  config: {partitions: [{queues: [{name: default}]}]}
  nodes: [{id: n1, capacity: {gpu: 1}}, {id: n2, capacity: {cpu: 8}}]
  steps:
    - submit: {priority: 100, requests: [{resources: {gpu: 1}, count: 501}]}
    - submit: {priority: -1, requests: [{id: low-priority, resources: {cpu: 1}}]}
    - expect: {containers: {low-priority: {state: allocated, node: n2}}}

- name: Four blocked jobs get four different pending reasons, which the log records
  config: {partitions: [{queues: [{name: capped, resources: {max: {cpu: 4}}}, {name: default}]}]}
  nodes: [{id: n1, capacity: {cpu: 4}, labels: {kind: x}}, {id: n2, capacity: {cpu: 4}, labels: {kind: y}}]
  steps:
    - submit: {queue: capped, requests: [*whole]}
    - submit: {queue: capped, requests: [{id: j1, resources: {cpu: 1}}]}
    - submit: {requests: [{id: j2, resources: {cpu: 1}, node_selector: {kind: x}}]}
    - submit: {requests: [{id: j3, resources: {cpu: 64}}]}
    - submit: {requests: [{id: j4, resources: {cpu: 1}, node_selector: {kind: z}}]}
    - expect:
        containers:
          j1: {reason: queue_max}
          j2: {reason: no_room}
          j3: {reason: too_large}
          j4: {reason: no_matching_node}
    - release: [j1, j2, j3, j4]
    - expect:
        events:
          - {type: request.waiting, container: j1, reason: queue_max}
          - {type: request.waiting, container: j2, reason: no_room}
          - {type: request.waiting, container: j3, reason: too_large}
          - {type: request.waiting, container: j4, reason: no_matching_node}

- name: Every attempt of a finished container can be queried a month later
  config: *low-and-high
  nodes: *four
  steps:
    - submit: {id: b, queue: low, requests: [{id: task, resources: {cpu: 4}}]}
    - submit: {id: a, queue: high, requests: [*whole]}
    - advance: 1m
    - release: a
    - release: {ids: [b], exit_code: 3}
    - snapshot
    - restart: {after: 30d}
    - expect:
        applications: {a: succeeded, b: failed}
        containers:
          task: {state: preempted, node: n1, by: a/1}
          task#2: {state: released, reason: failed, exit_code: 3, node: n1}

- name: An unhealthy GPU does not block a healthy one
  nodes: [{id: n1, capacity: {gpu: 2}}]
  steps:
    - submit: {id: a, requests: [&gpu {resources: {gpu: 1}}]}
    - device: {node: n1, index: 0, healthy: false}
    - submit: {id: b, requests: [*gpu]}
    - expect: {containers: {a/1: {state: allocated, unhealthy_devices: [0]}}}
    - release: a
    - submit: {id: c, requests: [*gpu]}
    - expect: {containers: {a/1: {devices: [0]}, b/1: {devices: [1]}, c/1: {reason: no_room}}}
    - device: {node: n1, index: 0, healthy: true}
    - expect: {containers: {c/1: {state: allocated, devices: [0]}}}

- name: A truncated snapshot, a missing snapshot and a backward clock step do not change the state
  nodes: *four
  steps:
    - submit: {requests: [{id: task, resources: {cpu: 1}, max_runtime: 1m}]}
    - crash: during-snapshot
    - restart: {clock_behind: 1h}
    - snapshot
    - restart: {snapshots: drop}
    - jump: 1d
    - expect: {events: [{type: container.released, container: task, reason: expired, at: 1d}]}

- name: A commit whose outcome is unknown takes effect once
  nodes: *four
  steps:
    - {submit: {requests: [*whole]}, fail: after-commit, retry: true}
    - {submit: {requests: [*whole]}, fail: before-commit, retry: true}
    - expect: {events: [{type: application.submitted, count: 2}]}
