- name: A conflicting edit is rejected atomically, and a lower maximum is previewed and then enforced
  config:
    partitions:
      - queues:
          - name: p
            resources: {guaranteed: {gpu: 8}}
            queues: [{name: a, resources: &four {guaranteed: {gpu: 4}}}, {name: b, resources: *four}]
  nodes: [{id: n1, capacity: {gpu: 8}}]
  steps:
    - submit: {id: a, queue: root.p.a, requests: [{resources: {gpu: 1}, count: 9, requeue: false}]}
    - config:
        partitions:
          - queues:
              - name: p
                resources: {guaranteed: {gpu: 6}}
                queues: [{name: a, resources: *four}, {name: b, resources: *four, weight: 2}]
      refused: "queue root.p: "
    - config: &lower
        partitions:
          - queues: [{name: p, queues: [{name: a, resources: {max: {gpu: 5}}}, {name: b}]}]
      dry_run: true
      reply: {applied: false, over_limit: [{queue: root.p.a, over: {gpu: 3}}]}
    - expect: {events: [{type: config.changed, count: 1}]}
    - {config: *lower, as: {user: olga, role: admin}}
    - advance: 10m
    - expect:
        containers: {a/9: {reason: queue_max}}
        queues: {root.p.a: {allocated: {gpu: 8}}}
        events: [{type: config.changed, cause: olga}]
    - config:
        partitions:
          - preemption: {quotapreemptionenabled: true}
            queues:
              - name: p
                queues: [{name: a, resources: {max: {gpu: 5}}, properties: {quota.preemption.delay: 1m}}, {name: b}]
    - advance: 10m
    - expect: {applications: {a: {containers: {allocated: 5, preempted: 3}}}}

- name: A removed queue drains, and is active again if it returns to the file
  config: &both {partitions: [{queues: [{name: a}, {name: b}]}]}
  nodes: &one [{id: n1, capacity: {cpu: 1}}]
  steps:
    - submit: {id: app, queue: b, requests: [{resources: {cpu: 1}, count: 2}]}
    - {config: &only-a {partitions: [{queues: [{name: a}]}]}, reply: {draining: [root.b]}}
    - {submit: {queue: b}, refused: draining}
    - release: app
    - expect: {containers: {app/2: allocated}, queues: {root.b: {state: draining}}}
    - config: *both
    - expect: {queues: {root.b: {state: active, allocated: {cpu: 1}}}}

- name: Recovery from a snapshot that is older than a queue's removal
  config: *both
  nodes: *one
  steps:
    - snapshot
    - submit: {id: finished, queue: b, requests: [{resources: {cpu: 1}}]}
    - release: finished
    - config: {partitions: [{queues: [{name: a}, {name: b, state: stopped}]}]}
    - {submit: {queue: b}, refused: stopped}
    - config: *only-a
    - submit: {id: running, queue: a, requests: [{resources: {cpu: 1}}]}
    - restart
    - expect:
        queues: {root.b: absent}
        applications: {running: running, finished: {state: succeeded, queue: root.b}}

- name: A dynamic queue keeps its template's guarantee, and is removed when idle
  config:
    partitions:
      - placementrules: [{name: user, create: true, parent: {name: fixed, value: users}}]
        queues: [{name: users, parent: true, submitacl: "*", childtemplate: {resources: {guaranteed: {cpu: 4}}}}]
  nodes: &eights
    - {id: n1, capacity: {cpu: 8}, heartbeat_timeout: 30s}
    - {id: n2, capacity: {cpu: 8}, heartbeat_timeout: 30s}
  steps:
    - {submit: {id: job, requests: [{resources: {cpu: 1}}]}, as: u1}
    - remove: n1
    - remove: n2
    - restart
    - register: *eights
    - expect: {queues: {root.users.u1: {guaranteed: {cpu: 4}, allocated: {cpu: 1}}}}
    - release: job
    - advance: 1m
    - expect: {queues: {root.users.u1: absent}}

- name: A percentage scales with the capacity of the cluster
  config: {partitions: [{queues: [{name: default, resources: {max: 50%}}]}]}
  nodes: [{id: n1, capacity: {cpu: 4}}]
  steps:
    - submit: {requests: [{resources: {cpu: 1}, count: 8}]}
    - expect: {queues: {root.default: {max: {cpu: 2}, allocated: {cpu: 2}}}}
    - register: {id: n2, capacity: {cpu: 4}}
    - expect: {queues: {root.default: {max: {cpu: 4}, allocated: {cpu: 4}}}}

- name: A node that shrinks keeps its containers, and gets no more until resources are available
  nodes: [{id: n1, capacity: {cpu: 4}}]
  steps:
    - submit: {id: app, requests: [{resources: {cpu: 2}, count: 3}]}
    - register: {id: n1, capacity: {cpu: 2}}
    - release: app/1
    - expect: {containers: {app/2: allocated, app/3: {reason: no_room}}}
    - release: app/2
    - expect: {containers: {app/3: allocated}}

- name: A dry run reports where an application would start, and submits nothing
  nodes: *one
  steps:
    - submit: {id: app, requests: [{resources: {cpu: 1}, count: 2}]}
      dry_run: true
      reply: {would_start: false, requests: [{nodes: [n1], reason: {code: no_room}}]}
    - expect: {applications: {app: absent}}

- name: A draining queue is removed during its quota preemption
  config:
    partitions: [{queues: [{name: root, queues: [{name: a}, {name: b}]}]}]
  nodes: [{id: n1, capacity: {cpu: 4}}]
  steps:
    - submit: {queue: a, requests: [{id: large, resources: {cpu: 4}}]}
    - config:
        partitions:
          - preemption: {quotapreemptionenabled: true}
            queues: [{name: a, resources: {max: {cpu: 1}}, properties: {quota.preemption.delay: 1h}}, {name: b}]
    - config: {partitions: [{preemption: {quotapreemptionenabled: true}, queues: [{name: b}]}]}
    - release: large
    - submit: {queue: b, requests: [{id: next, resources: {cpu: 4}}]}
    - expect: {containers: {next: allocated}, events: [{type: queue.removed, queue: root.a}]}
