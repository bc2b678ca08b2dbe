# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: A lower group limit blocks a user whose user limit is higher (LIM-2)
  config:
    partitions:
      - queues:
          - name: default
            submitacl: "*"
            limits:
              - {users: [testuser], maxresources: {memory: 5}, maxapplications: 100}
              - {groups: [testgroup], maxresources: {memory: 5}, maxapplications: 1}
  nodes: [{id: n1, capacity: {memory: 10}}]
  steps:
    - {submit: {id: one, requests: [{resources: {memory: 2}}]}, as: &member {user: testuser, groups: [testgroup]}}
    - {submit: {id: two, requests: [{resources: {memory: 2}}]}, as: *member}
    - expect: {applications: {one: running, two: pending}, containers: {two/1: {reason: max_applications}}}
    - release: one
    - expect: {applications: {two: running}}

- name: A parent's maxapplications covers all of its leaves
  config:
    partitions:
      - queues:
          - name: p
            maxapplications: 1
            queues: [{name: a, maxapplications: 1}, {name: b, maxapplications: 1}]
  nodes: &eight [{id: n1, capacity: {cpu: 8}}]
  steps:
    - submit: {id: one, queue: root.p.a, requests: [&core {resources: {cpu: 1}}]}
    - submit: {id: two, queue: root.p.b, requests: [*core]}
    - request: {application: one, requests: [*core]}
    - expect: {containers: {one/2: allocated, two/1: {reason: max_applications}}}
    - cancel: one
    - expect: {applications: {two: running}}

- name: The user wildcard limits each user, and the group wildcard is one shared limit
  config:
    partitions:
      - queues:
          - name: default
            submitacl: "*"
            limits:
              - {users: [ci], maxresources: {cpu: 4}}
              - {groups: [staff], maxresources: {cpu: 8}}
              - {users: ["*"], maxresources: {cpu: 2}}
              - {groups: ["*"], maxresources: {cpu: 3}}
  nodes: [{id: n1, capacity: {cpu: 20}}]
  steps:
    - {submit: {id: ci, requests: [&five {resources: {cpu: 1}, count: 5}]}, as: {user: ci, groups: [staff]}}
    - {submit: {id: sue, requests: [*five]}, as: {user: sue, groups: [guests]}}
    - {submit: {id: bob, requests: [*five]}, as: {user: bob, groups: [visitors]}}
    - expect:
        applications: {ci: {containers: {allocated: 4}}, sue: {containers: {allocated: 2}}, bob: {containers: {allocated: 1}}}
        containers: {sue/5: {reason: user_limit}, bob/5: {reason: group_limit}}

- name: A maximum of zero allows no allocation
  config: {partitions: [{queues: [{name: default, resources: {max: {gpu: 0}}}]}]}
  nodes: [{id: n1, capacity: {cpu: 4, gpu: 1}}]
  steps:
    - submit: {requests: [{id: gpu, resources: {gpu: 1}}, {id: cpu, resources: {cpu: 1}}]}
    - expect: {containers: {gpu: {reason: queue_max}, cpu: allocated}}

- name: The user share divides a queue among users with demand
  config: {partitions: [{queues: [{name: default, submitacl: "*", properties: {user.share.min: 25}}]}]}
  steps:
    - {submit: {id: sue, requests: [&many {resources: {cpu: 1}, count: 8}]}, as: sue}
    - {submit: {id: bob, requests: [*many]}, as: bob}
    - register: *eight
    - expect: {applications: {sue: {containers: {allocated: 4}}, bob: {containers: {allocated: 4}}}}

- name: The user factor is a hard limit, even in an empty cluster
  config:
    partitions:
      - queues: [{name: default, submitacl: "*", resources: {guaranteed: {cpu: 2}}, properties: {user.share.factor: 1.5}}]
  nodes: *eight
  steps:
    - {submit: {id: sue, requests: [*many]}, as: sue}
    - expect: {applications: {sue: {containers: {allocated: 3}}}, containers: {sue/8: {reason: user_limit}}}

- name: Masters are limited to master.share.max, but one may always start
  config: {partitions: [{queues: [{name: default, properties: {master.share.max: 0.25}}]}]}
  nodes: *eight
  steps:
    - submit: {id: one, requests: [{resources: {cpu: 3}, master: true}]}
    - submit: {id: two, requests: [{resources: {cpu: 1}, master: true}]}
    - request: {application: one, requests: [{id: worker, resources: {cpu: 4}}]}
    - expect: {containers: {one/1: allocated, worker: allocated, two/1: {reason: master_share}}}
    - release: one/1
    - expect: {applications: {one: succeeded, two: running}}

- name: Priority between users is capped at priority.max
  config:
    partitions:
      - queues: [{name: default, submitacl: "*", properties: {priority.max: 1}}]
  steps:
    - {submit: {id: plain, requests: [*core]}, as: ann}
    - {submit: {id: low-priority, priority: 1, requests: [*core]}, as: bob}
    - {submit: {id: high-priority, priority: 1000, requests: [*core]}, as: sue}
    - submit: {id: admins, priority: 2, requests: [*core]}
    - register: {id: n1, capacity: {cpu: 1}}
    - calm
    - expect:
        events:
          - {type: container.allocated, application: admins}
          - {type: container.allocated, application: low-priority}
          - {type: container.allocated, application: high-priority}
          - {type: container.allocated, application: plain}

- name: A queue sets the default and maximum run time, and an outage does not extend it
  config: {partitions: [{queues: [{name: default, properties: {runtime.default: 1m, runtime.max: 1h}}]}]}
  nodes: *eight
  steps:
    - {submit: {requests: [{resources: {cpu: 1}, max_runtime: 2h}]}, refused: runtime.max}
    - submit: {requests: [{id: default-runtime, resources: {cpu: 1}}, {id: long, resources: {cpu: 1}, max_runtime: 10m}]}
    - restart: {after: 5m}
    - advance: 1h
    - expect:
        events:
          - {type: container.released, container: default-runtime, reason: expired, at: 5m}
          - {type: container.released, container: long, reason: expired, at: 10m}

- name: A lease ends an application unless it is renewed, but does not expire because of an outage
  nodes: *eight
  steps:
    - submit: {id: app, lease: 30s, requests: [*core]}
    - advance: 20s
    - renew: app
    - advance: 20s
    - restart: {after: 60s}
    - advance: 29s
    - expect: {applications: {app: running}}
    - advance: 1s
    - expect: {applications: {app: failed}, cluster: {allocated: {}}}
