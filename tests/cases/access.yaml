# Cases with a code in their name take their values and outcomes from the tests of Apache YuniKorn.
- name: An admin ACL allows only its group to submit (ACL-1)
  config:
    partitions:
      - queues:
          - name: tenants
            queues: [{name: group-a, adminacl: " group-a"}, {name: group-b, adminacl: " group-b"}]
  steps:
    - {submit: {queue: root.tenants.group-a}, as: &sue {user: sue, groups: [group-a]}, reply: {queue: root.tenants.group-a}}
    - {submit: {queue: root.tenants.group-b}, as: *sue, refused: 403}
    - {submit: {queue: root.tenants.group-a}, as: &kim {user: kim, groups: [group-b]}, refused: 403}
    - {submit: {queue: root.tenants.group-b}, as: *kim, reply: {queue: root.tenants.group-b}}
    - {submit: {queue: root.tenants.group-a}, as: anonymous, refused: 403}
    - {submit: {queue: root.tenants.group-b}, as: anonymous, refused: "rule 1 (provided): no ACL on root.tenants.group-b"}
    - expect:
        events: [{type: application.rejected, user: sue}, {type: application.rejected, user: anonymous}]

- name: A leaf without an ACL inherits its parent's grant (ACL-2)
  config:
    partitions:
      - placementrules: [{name: user, parent: {name: fixed, value: testparent}}]
        queues: [{name: testparent, submitacl: "*", queues: [{name: testchild}]}]
  steps:
    - {submit: {}, as: testchild, reply: {queue: root.testparent.testchild}}
    - {submit: {}, as: other-user, refused: there is no queue root.testparent.other-user}
    - expect: {queues: {root.testparent.other-user: absent}}

- name: A full path is used unchanged, and a short name is resolved under the parent rule (PLACE-1)
  config:
    partitions:
      - placementrules: [{name: provided, create: true, parent: {name: user, create: true}}]
        queues: [{name: root, submitacl: "*"}]
  steps:
    - {submit: {queue: my_special_queue}, as: developer, reply: {queue: root.developer.my_special_queue}}
    - {submit: {queue: root.dev_queue}, as: developer, reply: {queue: root.dev_queue}}
    - expect: {events: [{type: queue.created, queue: root.developer}]}

- name: A dot in a user name is escaped, and no queue is created without create (PLACE-2)
  config:
    partitions:
      - placementrules: [{name: user}]
        queues: [{name: root, submitacl: "*", queues: [{name: finance_dot_test}]}]
  steps:
    - {submit: {}, as: finance.test, reply: {queue: root.finance_dot_test}}
    - {submit: {}, as: developer, refused: no queue takes it}

- name: Only a submission that names no queue falls back to root.default (PLACE-4)
  config:
    partitions:
      - queues:
          - name: root
            submitacl: any-user
            queues:
              - {name: default, submitacl: "*"}
              - {name: provided, submitacl: "*"}
              - {name: acldeny, submitacl: " "}
              - {name: parent, parent: true, submitacl: "*"}
  steps:
    - {submit: {queue: provided}, as: any-user, reply: {queue: root.provided}}
    - {submit: {}, as: any-user, reply: {queue: root.default}}
    - {submit: {queue: unknown}, as: any-user, refused: there is no queue root.unknown}
    - {submit: {queue: root.parent}, as: any-user, refused: is a parent queue}
    - {submit: {queue: root.acldeny}, as: deny-user, refused: 403}

- name: Rules are tried in order, each with its filter
  config:
    partitions:
      - placementrules:
          - {name: fixed, value: ci, filter: {users: [^bot-]}}
          - {name: tag, value: team, create: true, filter: {type: deny, groups: [guests]}}
        queues: [{name: root, submitacl: "*", queues: [{name: ci}, {name: default}]}]
  steps:
    - {submit: {tags: {team: red}}, as: bot-1, reply: {queue: root.ci}}
    - {submit: {tags: {team: red}}, as: sue, reply: {queue: root.red}}
    - {submit: {tags: {team: red}}, as: {user: tim, groups: [guests]}, reply: {queue: root.default}}

- name: A queue's admin may cancel and move its applications, and other users may not
  config:
    partitions:
      - queues: [{name: root, submitacl: "*", queues: [{name: a, adminacl: boss}, {name: b}]}]
  nodes: [{id: n1, capacity: {cpu: 4}}]
  steps:
    - {submit: {id: one, queue: a, requests: [{resources: {cpu: 1}}]}, as: sue}
    - {submit: {id: two, queue: a, requests: [{resources: {cpu: 2}}]}, as: sue}
    - {cancel: one, as: bob, refused: 403}
    - {cancel: one, as: boss}
    - {move: {application: two, queue: b}, as: boss}
    - {cancel: two, as: boss, refused: 403}
    - expect:
        applications: {one: cancelled, two: {queue: root.b}}
        queues: {root.a: {allocated: {}}, root.b: {allocated: {cpu: 2}}}

- name: A move that would exceed a limit is rejected
  config:
    partitions:
      - queues:
          - name: root
            submitacl: "*"
            queues:
              - {name: open}
              - {name: small, resources: {max: {cpu: 2}}}
              - {name: rationed, limits: [{users: [sue], maxresources: {cpu: 2}}]}
              - {name: single, maxapplications: 1}
  nodes: [{id: n1, capacity: {cpu: 8}}]
  steps:
    - {submit: {id: one, queue: single, requests: [{resources: {cpu: 1}}]}, as: sue}
    - {submit: {id: big, queue: open, requests: [{resources: {cpu: 3}}]}, as: sue}
    - {move: {application: big, queue: small}, as: sue, refused: 409}
    - {move: {application: big, queue: rationed}, as: sue, refused: 409}
    - {move: {application: big, queue: single}, as: sue, refused: 409}
    - {move: {application: one, queue: rationed}, as: sue}
    - move: {application: big, queue: small}
    - expect:
        applications: {one: {queue: root.rationed}, big: {queue: root.small}}

- name: A revoked or expired token stays invalid after a restart
  steps:
    - token: {user: sue}
    - token: {user: bob, expires: 1h}
    - {submit: {}, as: sue}
    - revoke: sue
    - restart
    - {submit: {}, as: sue, refused: 401}
    - {submit: {}, as: bob}
    - restart: {after: 2h}
    - {submit: {}, as: bob, refused: expired}
