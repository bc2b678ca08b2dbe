- name: The newest master is requeued for the oldest application when masters fill the cluster
  nodes: &four-cpus [{id: n1, capacity: {cpu: 4}}]
  steps:
    - submit: &four-drivers
        - {id: s1, requests: [&driver {master: true, resources: {cpu: 1}}]}
        - {id: s2, requests: [*driver]}
        - {id: s3, requests: [*driver]}
        - {id: s4, requests: [*driver]}
    - advance: 10s
    - request: {application: s2, requests: [{id: e2, resources: {cpu: 1}}]}
    - request: &executor {application: s1, requests: [{id: e1, resources: {cpu: 1}}]}
    - advance: 10h
    - expect:
        containers: {e1: allocated, "s4/1": preempted}
        applications: {s4: running}
        events:
          - {type: container.preempting, container: s4/1, by: e1, at: 40s}
          - {type: container.preempting, count: 1}

- name: A gang of workers preempts as many masters as it needs, but none that is not preemptible
  nodes: *four-cpus
  steps:
    - submit:
        - {id: s1, requests: [*driver]}
        - {id: s2, requests: [*driver]}
        - {id: s3, requests: [*driver]}
        - {id: s4, requests: [{master: true, resources: {cpu: 1}, preemptible: false}]}
    - request: {application: s1, requests: [{resources: {cpu: 1}, count: 2, gang: workers}]}
    - advance: 1m
    - expect:
        applications: {s1: {containers: {allocated: 3}}}
        containers: {s2/1: preempted, s3/1: preempted, s4/1: allocated}

- name: No master is preempted while a worker uses the requested resources
  nodes: *four-cpus
  steps:
    - submit:
        - {id: s1, requests: [*driver]}
        - {id: s2, requests: [*driver, {id: worker, resources: {cpu: 1}}]}
        - {id: s3, requests: [*driver]}
    - request: *executor
    - advance: 1h
    - expect: &no-preemption {events: [{type: container.preempting, count: 0}]}

- name: No master is preempted for a newer application
  nodes: *four-cpus
  steps:
    - submit: *four-drivers
    - request: {application: s4, requests: [{resources: {cpu: 1}}]}
    - advance: 1h
    - expect: *no-preemption

- name: No master is preempted where preemption is disabled
  config: {partitions: [{preemption: {enabled: false}, queues: [{name: default}]}]}
  nodes: *four-cpus
  steps:
    - submit: *four-drivers
    - request: *executor
    - advance: 1h
    - expect: *no-preemption

- name: Masters that fill a queue's maximum are preempted within that queue
  config: {partitions: [{queues: [{name: default, resources: {max: {cpu: 4}}}, {name: other}]}]}
  nodes: &eight-cpus [{id: n1, capacity: {cpu: 8}}]
  steps:
    - submit: *four-drivers
    - submit: {id: outside, queue: other, requests: [*driver]}
    - submit: {queue: other, requests: [{resources: {cpu: 1}}]}
    - request: *executor
    - advance: 1m
    - expect: {containers: {e1: allocated, s4/1: preempted, outside/1: allocated}}

- name: Masters that fill a user's limit are preempted for that user's oldest application
  config:
    partitions:
      - queues: [{name: default, submitacl: "*", limits: [{users: ["*"], maxresources: {cpu: 4}}]}]
  nodes: *eight-cpus
  steps:
    - {submit: *four-drivers, as: ann}
    - {submit: {id: outside, requests: [*driver]}, as: bob}
    - {request: *executor, as: ann}
    - advance: 1m
    - expect: {containers: {e1: allocated, s4/1: preempted, outside/1: allocated}}

- name: A master of another queue is preempted, unless that queue is within its guarantee
  config: {partitions: [{queues: [{name: a}, {name: b}, {name: c, resources: {guaranteed: {cpu: 1}}}]}]}
  nodes: [{id: n1, capacity: {cpu: 3}}]
  steps:
    - submit:
        - {id: s1, queue: a, requests: [*driver]}
        - {id: s2, queue: b, requests: [*driver]}
        - {id: s3, queue: c, requests: [*driver]}
    - request: *executor
    - advance: 1m
    - expect: {containers: {e1: allocated, s2/1: preempted, s3/1: allocated}}

- name: A reservation that is blocked by masters does not block their workers
  nodes: *four-cpus
  steps:
    - submit: {id: s1, requests: [*driver]}
    - submit: {requests: [{id: large, resources: {cpu: 4}}]}
    - advance: 5s
    - request: *executor
    - advance: 1m
    - expect: {containers: {e1: allocated, large: reserved}}
