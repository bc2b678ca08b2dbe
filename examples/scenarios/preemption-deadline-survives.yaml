# A victim gets an eviction notice, and is killed when its grace period ends. A restart in between
# neither cancels the kill nor restarts the grace period.
name: A preemption deadline survives a crash
config:
  partitions:
    - queues:
        - name: root
          properties: {preemption.delay: 0s, preemption.grace: 10s}
          queues:
            - {name: batch}
            - {name: web, resources: {guaranteed: {cpu: 4}}}
nodes:
  - {id: n1, capacity: {cpu: 4}}
steps:
  - submit: {id: job, queue: batch, requests: [{id: victim, resources: {cpu: 4}}]}
  - submit: {id: site, queue: web, requests: [{id: preemptor, resources: {cpu: 4}}]}
  - expect:
      containers:
        victim: {state: preempting, by: preemptor}
        preemptor: {state: reserved, node: n1}

  - snapshot
  - crash
  - restart: {after: 1s}
  - expect:
      containers: {victim: preempting}

  - advance: 9s
  - expect:
      containers:
        preemptor: allocated
        victim: preempted
        # The next attempt keeps the scheduling order of the first.
        victim#2: {reason: no_room}
      events:
        - {type: container.preempting, container: victim, at: 0s, deadline: 10s}
        - {type: service.started, at: 1s}
        - {type: container.preempted, container: victim, at: 10s}
        - {type: container.allocated, container: preemptor, at: 10s}
