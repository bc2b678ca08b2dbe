# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: A guarantee is reclaimed under a parent that is at its maximum (PRE-1)
  config:
    partitions:
      - queues:
          - name: parent
            resources: {max: {vcore: 10}}
            properties: {preemption.delay: 1ms}
            queues:
              - {name: leaf1, resources: {guaranteed: {vcore: 5}}}
              - {name: leaf2, resources: {guaranteed: {vcore: 5}}}
  nodes: &tens
    - {id: n1, capacity: {vcore: 10}, confirms: true}
    - {id: n2, capacity: {vcore: 10}, confirms: true}
  steps:
    - submit:
        queue: root.parent.leaf1
        requests:
          - {id: a1, resources: {vcore: 5}, priority: 2}
          - {id: a2, resources: {vcore: 5}, priority: 1, requeue: false}
    - submit: {queue: root.parent.leaf2, requests: [{id: b1, resources: {vcore: 5}, priority: 1}]}
    - advance: 1s
    - expect: {containers: {a1: {state: allocated, node: n1}, a2: {state: preempting, node: n2}, b1: reserved}}
    - release: {ids: [a2], signalled: true}
    - expect:
        containers: {a2: preempted}
        cluster: {containers: {allocated: 2, reserved: 0, preempting: 0}}
        queues: {root.parent.leaf1: {allocated: {vcore: 5}}, root.parent.leaf2: {allocated: {vcore: 5}}}

- name: Non-preemptible containers are evicted last, and preemption stops at the guarantee (PRE-2)
  config:
    partitions:
      - queues:
          - name: rt
            properties: {preemption.delay: 10s}
            resources: {max: {vcore: 16}}
            queues:
              - {name: q1, resources: &three {max: {vcore: 8}, guaranteed: {vcore: 3}}}
              - {name: q2, resources: *three}
              - {name: q3, resources: *three}
  nodes: &hundred [{id: n1, capacity: {vcore: 100}}]
  steps:
    - submit: {id: a1, queue: root.rt.q1, requests: [&eight {resources: {vcore: 1}, count: 8, requeue: false}]}
    - submit: {id: a2, queue: root.rt.q2, requests: [{<<: *eight, preemptible: false}]}
    - submit: {id: a3, queue: root.rt.q3, requests: [*eight]}
    - advance: 300s
    - expect:
        applications: {a1: {containers: {allocated: 5, preempted: 3}}, a2: {containers: {allocated: 8}}}
        queues: {root.rt.q3: {allocated: {vcore: 3}, pending: {vcore: 5}}}

# YuniKorn leaves q1 and q3 with 10 each. Here each victim comes from the subtree that is furthest
# above its guarantee: a from 15 to 7, b to 14, and at a tie of 1.4 times the guarantee, a again.
- name: A fenced queue cannot preempt outside its fence, but can be preempted from outside (PRE-4)
  config:
    partitions:
      - queues:
          - name: rt
            properties: {preemption.policy: fence, preemption.delay: 10s}
            resources: {max: {vcore: 30}}
            queues:
              - name: a
                properties: &fence {preemption.policy: fence}
                resources: {max: {vcore: 15}, guaranteed: {vcore: 5}}
                queues:
                  - {name: q1, resources: {guaranteed: {vcore: 2}}}
                  - {name: q2, resources: {guaranteed: {vcore: 2}}, properties: *fence}
              - name: b
                properties: *fence
                resources: {max: {vcore: 15}, guaranteed: {vcore: 10}}
                queues: [{name: q3, resources: {guaranteed: {vcore: 10}}}]
              - {name: sys, resources: {max: {vcore: 15}, guaranteed: {vcore: 10}}}
  nodes: *hundred
  steps:
    - submit: {queue: root.rt.a.q1, requests: [&fifteen {resources: {vcore: 1}, count: 15, requeue: false}]}
    - submit: {queue: root.rt.a.q2, requests: [*fifteen]}
    - advance: 60s
    - expect: {queues: {root.rt.a.q2: {allocated: {}}}, events: [{type: container.preempting, count: 0}]}
    - submit: {queue: root.rt.b.q3, requests: [*fifteen]}
    - expect: {queues: {root.rt.b.q3: {allocated: {vcore: 15}}}}
    - submit: {queue: root.rt.sys, requests: [*fifteen]}
    - advance: 600s
    - expect:
        queues:
          root.rt.sys: {allocated: {vcore: 10}}
          root.rt.a.q1: {allocated: {vcore: 6}}
          root.rt.a.q2: {allocated: {}}
          root.rt.b.q3: {allocated: {vcore: 14}}

- name: An admin's pinned request preempts without a guarantee, even in its own application (PRE-5)
  nodes: *tens
  steps:
    - submit: {id: app, requests: [{id: a1, resources: {vcore: 8}, requeue: false}]}
    - request: {application: app, requests: [{id: a2, resources: {vcore: 8}, node: n1}]}
    - expect: {containers: {a1: preempting, a2: {state: reserved, node: n1}}}
    - release: {ids: [a1], signalled: true}
    - expect: {containers: {a2: {state: allocated, node: n1}}, nodes: {n2: {containers: {}}}}

- name: A user's pinned request preempts nothing
  nodes: &four [{id: n1, capacity: {cpu: 4}}]
  steps:
    - {submit: {requests: [{id: held, resources: {cpu: 4}}]}, as: bob}
    - {submit: {priority: 100, requests: [{resources: {cpu: 4}, node: n1}]}, as: sue}
    - advance: 5m
    - expect: {containers: {held: allocated}}

- name: An eviction notice has the preemptor and the usage, and the victim keeps its scheduling order
  config: &halves
    partitions:
      - queues:
          - name: root
            properties: {preemption.delay: 5s, preemption.grace: 10s}
            queues: &two-and-two
              - {name: a, resources: {guaranteed: {cpu: 2}}}
              - {name: b, resources: {guaranteed: {cpu: 2}}}
  nodes: *four
  steps:
    - submit: &pair {id: a, queue: a, requests: [{id: old, resources: {cpu: 2}}, {id: new, resources: {cpu: 2}}]}
    - submit: &guaranteed {id: b, queue: b, requests: [{id: preemptor, resources: {cpu: 2}}]}
    - submit: {queue: a, requests: [{id: later, resources: {cpu: 2}}]}
    - advance: 15s
    - release: old
    - expect:
        containers: {new#2: allocated, later: {reason: no_room}}
        events:
          - type: container.preempting
            container: new
            at: 5s
            deadline: 15s
            by: preemptor
            lacking: [cpu]
            giver: {queue: root.a, used: {cpu: 4}, guaranteed: {cpu: 2}}
            taker: {queue: root.b, used: {}, guaranteed: {cpu: 2}}
          - {type: container.preempted, container: new, at: 15s}
          - {type: container.requested, replaces: new, attempt: 2}

- name: An eviction is cancelled when the preemptor no longer needs it
  config: *halves
  nodes: *four
  steps:
    - submit: *pair
    - submit: *guaranteed
    - advance: 6s
    - expect: {containers: {new: preempting}}
    - release: old
    - advance: 1m
    - expect: {containers: {new: allocated, preemptor: allocated}, events: [{type: container.spared, container: new}]}

- name: Another victim is selected when a node refuses an eviction
  config: *halves
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true}]
  steps:
    - submit: *pair
    - submit: *guaranteed
    - advance: 6s
    - {refuse_preemption: new, as: {node: n1}}
    - advance: 6s
    - expect: {containers: {new: allocated, old: {state: preempting, by: preemptor}}}

- name: Nothing is preempted unless the whole request then fits on one node
  config:
    partitions:
      - queues:
          - name: root
            properties: &at-once {preemption.delay: 0s, preemption.grace: 0s}
            queues:
              - {name: a}
              - {name: fixed, properties: {preemption.policy: disabled}}
              - {name: b, resources: {guaranteed: {cpu: 2}}}
  nodes: [{id: n1, capacity: {cpu: 2}}, {id: n2, capacity: {cpu: 2}}]
  steps:
    - submit: {queue: fixed, requests: [{resources: {cpu: 1}, count: 2}]}
    - submit: {queue: a, requests: [{resources: {cpu: 1}, count: 2}]}
    - submit: *guaranteed
    - advance: 1m
    - expect: {events: [{type: container.preempting, count: 0}]}

- name: Victims are ordinary containers first, then non-preemptible ones, then masters
  config: &all-guaranteed
    partitions:
      - queues:
          - name: root
            properties: *at-once
            queues: &a-and-b [{name: a}, {name: b, resources: {guaranteed: {cpu: 10}}}]
  nodes: [{id: n1, capacity: {cpu: 3}}]
  steps:
    - submit:
        id: a
        queue: a
        requests:
          - {id: worker, resources: {cpu: 1}}
          - {id: opted-out, resources: {cpu: 1}, preemptible: false}
          - {id: master, resources: {cpu: 1}, master: true}
    - submit: {id: b, queue: b, requests: [&one {resources: {cpu: 1}}]}
    - expect: {containers: {worker: preempted, opted-out: allocated, master: allocated}}
    - request: {application: b, requests: [*one]}
    - expect: {containers: {opted-out: preempted, master: allocated}}
    - request: {application: b, requests: [*one]}
    - expect: {containers: {master: preempted}}

- name: Two workers on another node are preempted before one master
  config: *all-guaranteed
  nodes: [{id: n1, capacity: {cpu: 2}}, {id: n2, capacity: {cpu: 2}}]
  steps:
    - submit: {id: a, queue: a, requests: [{id: master, resources: {cpu: 2}, master: true}, {resources: {cpu: 1}, count: 2}]}
    - submit: *guaranteed
    - expect: {containers: {master: allocated, preemptor: {node: n2}}}

- name: A container of higher priority is not a victim, and priority.offset applies
  config:
    partitions:
      - queues:
          - name: root
            properties: *at-once
            queues:
              - {name: urgent, properties: {priority.offset: 5}}
              - {name: a}
              - {name: b, resources: {guaranteed: {cpu: 4}}}
  nodes: [{id: n1, capacity: {cpu: 3}}]
  steps:
    - submit: {queue: a, requests: [{id: plain, resources: {cpu: 1}}, {id: high, resources: {cpu: 1}, priority: 1}]}
    - submit: {queue: urgent, requests: [{id: with-offset, resources: {cpu: 1}}]}
    - submit: {queue: b, requests: [{resources: {cpu: 1}, count: 3}]}
    - advance: 1m
    - expect: {containers: {plain: preempted, high: allocated, with-offset: allocated}}

- name: A leaf within the dead zone is not preempted
  config:
    partitions:
      - queues:
          - name: root
            properties: {<<: *at-once, preemption.deadzone: 0.25}
            queues:
              - {name: near, resources: {guaranteed: {cpu: 4}}}
              - {name: far, resources: {guaranteed: {cpu: 2}}}
              - {name: b, resources: {guaranteed: {cpu: 2}}}
  nodes: [{id: n1, capacity: {cpu: 8}}]
  steps:
    - submit: {queue: near, requests: [{resources: {cpu: 1}, count: 5}]}
    - submit: {queue: far, requests: [{resources: {cpu: 1}, count: 3}]}
    - submit: {queue: b, requests: [{resources: {cpu: 1}, count: 2}]}
    - advance: 1m
    - expect: {queues: {root.near: {allocated: {cpu: 5}}, root.far: {allocated: {cpu: 2}}, root.b: {allocated: {cpu: 1}}}}

- name: Damping preempts a fraction of the demand in each cycle
  config:
    partitions: [{queues: [{name: root, properties: {<<: *at-once, preemption.damping: 0.5}, queues: *a-and-b}]}]
  nodes: &ten [{id: n1, capacity: {cpu: 10}}]
  steps:
    - submit: &filler {id: a, queue: a, requests: [{resources: {cpu: 1}, count: 10}]}
    - submit: &eight-guaranteed {id: b, queue: b, requests: [{resources: {cpu: 1}, count: 8}]}
    - expect: {queues: {root.b: {allocated: {cpu: 4}}}}
    - advance: 3s
    - expect: {queues: {root.b: {allocated: {cpu: 6}}}}
    - advance: 6s
    - expect: {queues: {root.b: {allocated: {cpu: 8}}}}

- name: A cycle preempts at most preemption.round.limit of the cluster
  config:
    partitions: [{queues: [{name: root, properties: {<<: *at-once, preemption.round.limit: 0.3}, queues: *a-and-b}]}]
  nodes: *ten
  steps:
    - submit: *filler
    - submit: *eight-guaranteed
    - advance: 2s
    - expect: {queues: {root.b: {allocated: {cpu: 3}}}}
    - advance: 1s
    - expect: {queues: {root.b: {allocated: {cpu: 6}}}}
    - advance: 3s
    - expect: {queues: {root.b: {allocated: {cpu: 8}}}}

- name: Observe mode records the victims once, and evicts none
  config:
    partitions: [{queues: [{name: root, properties: {<<: *at-once, preemption.observe: true}, queues: *a-and-b}]}]
  nodes: *ten
  steps:
    - submit: *filler
    - submit: *eight-guaranteed
    - advance: 1m
    - restart
    - advance: 1m
    - expect:
        applications: {a: {containers: {allocated: 10}}}
        events: [{type: preemption.observed, count: 8}]

- name: A partition can disable preemption
  config:
    partitions: [{preemption: {enabled: false}, queues: *two-and-two}]
  nodes: *four
  steps:
    - submit: *pair
    - submit: *guaranteed
    - advance: 10m
    - expect: {applications: {b: pending}}

- name: A victim whose master ends in the same report is stopped, not preempted
  config: *halves
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true}]
  steps:
    - submit: {id: a, queue: a, requests: [{id: master, resources: {cpu: 2}, master: true}, {id: worker, resources: {cpu: 2}}]}
    - submit: *guaranteed
    - advance: 6s
    - release: {ids: [master, worker], exit_code: 1}
    - expect: {containers: {worker: {state: released, reason: cancelled}}, applications: {a: failed}}

- name: A victim is not reallocated between two short preemptors
  config:
    partitions: [{queues: [{name: a}, {name: b, resources: {guaranteed: {cpu: 3}}}]}]
  nodes: [{id: n1, capacity: {cpu: 4, memory: 4}}]
  steps:
    - submit: {queue: b, requests: [{resources: {cpu: 2}}]}
    - submit: {queue: a, requests: [{id: victim, resources: {cpu: 2}}]}
    - submit: {id: short, queue: b, requests: [{resources: {cpu: 1, memory: 4}, count: 5, max_runtime: 3s}]}
    - advance: 5m
    - expect: {containers: {victim#2: allocated}, events: [{type: container.preempted, count: 1}]}

- name: Nothing is preempted for a request whose headroom an earlier request of its queue has reserved
  config:
    partitions: [{queues: [{name: a}, {name: b, resources: {guaranteed: {cpu: 7}, max: {cpu: 7}}}]}]
  nodes: [{id: n1, capacity: {cpu: 8}}]
  steps:
    - submit: {queue: b, requests: [{id: first, resources: {cpu: 4}}]}
    - submit: {queue: a, requests: [{id: over-guarantee, resources: {cpu: 4}}]}
    - submit: {queue: b, requests: [{id: large, resources: {cpu: 6}}]}
    - advance: 5s
    - submit: {queue: b, requests: [{id: small, resources: {cpu: 2}}]}
    - advance: 5m
    - expect: {containers: {over-guarantee: allocated, large: reserved, small: {reason: reserved_for_other}}}
    - release: first
    - advance: 1m
    - expect: {containers: {over-guarantee: preempted, large: allocated}}

- name: A preemptor abandons an overdue victim on time, although other containers left its node
  config: {partitions: [{queues: [{name: a}, {name: b, resources: {guaranteed: {cpu: 2}}}]}]}
  nodes: [{id: n1, capacity: {cpu: 3}, confirms: true}]
  steps:
    - submit: {queue: a, requests: [{id: unrelated, resources: {cpu: 1}}, {id: stuck, resources: {cpu: 2}}]}
    - submit: *guaranteed
    - advance: 55s
    - cancel: unrelated
    - advance: 10s
    - release: unrelated
    - advance: 1m
    - expect: {events: [{type: container.unreserved, container: preemptor, cause: room-not-made, at: 75s}]}

- name: A queue does not preempt for resources that its own overdue containers still use
  config: {partitions: [{queues: [{name: a, resources: {guaranteed: {cpu: 4}}}, {name: b}]}]}
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true}, {id: n2, capacity: {cpu: 4}}]
  steps:
    - submit: {queue: a, requests: [{id: stuck, resources: {cpu: 4}}]}
    - submit: {queue: b, requests: [{id: over-guarantee, resources: {cpu: 4}}]}
    - cancel: stuck
    - advance: 60s
    - submit: {queue: a, requests: [{id: next, resources: {cpu: 4}}]}
    - advance: 120s
    - expect: {containers: {stuck: stopping, over-guarantee: allocated}}

- name: Resources that an admin's pinned request would preempt immediately are not allocated
  nodes: [{id: n1, capacity: {cpu: 2}}]
  steps:
    - submit: {requests: [{id: first, resources: {cpu: 2}, node: n1}]}
    - submit: {requests: [{id: early, resources: {cpu: 2}}]}
    - advance: 5s
    - submit: {requests: [{id: pinned, resources: {cpu: 2}, node: n1}]}
    - release: first
    - advance: 1m
    - expect: {containers: {pinned: allocated, early: {reason: no_room}}}

- name: Nothing is preempted on a node whose gang has reserved another node that fits
  config: {partitions: [{queues: [{name: a, resources: {guaranteed: {cpu: 2}}}, {name: b}]}]}
  nodes: [{id: n1, capacity: {cpu: 4}, confirms: true}]
  steps:
    - submit: {queue: b, requests: [{id: over-guarantee, resources: {cpu: 4}}]}
    - register: {id: n2, capacity: {cpu: 4}}
    - submit: {queue: a, requests: [{resources: {cpu: 4}, count: 2, gang: g}]}
    - advance: 5s
    - submit: {queue: a, requests: [{id: preemptor, resources: {cpu: 2}}]}
    - advance: 1m
    - expect: {containers: {over-guarantee: allocated, preemptor: {state: allocated, node: n2}}}
