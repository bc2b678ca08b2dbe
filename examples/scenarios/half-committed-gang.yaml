# All members of a gang are allocated in one commit. A crash before or after that commit never
# leaves the gang partially allocated.
name: A gang allocation is atomic
nodes:
  - {id: n1, capacity: {gpu: 1}}
  - {id: n2, capacity: {gpu: 1}}
steps:
  - submit: {id: training, requests: [{resources: {gpu: 1}, count: 3, gang: ranks}]}
  - expect:
      cluster: {allocated: {}}

  # The third node makes the gang feasible, but the service crashes before committing the
  # allocation.
  - register: {id: n3, capacity: {gpu: 1}}
    crash: before-commit
  - restart
  - expect:
      nodes: {n3: absent}
      cluster: {allocated: {}}

  # This time the service crashes after the commit and before the reply.
  - register: {id: n3, capacity: {gpu: 1}}
    crash: after-commit
  - restart
  - expect:
      applications: {training: {containers: {allocated: 3}}}
      events:
        - {type: container.allocated, count: 3}
