# Victims are selected newest first, and here the master is the newest container. If the restart
# lost its `master` flag, it would be preempted first, which would end its whole application.
name: A master is still the last victim after a restart
config:
  partitions:
    - queues:
        - name: root
          properties: {preemption.delay: 0s, preemption.grace: 0s}
          queues:
            - {name: batch, resources: {guaranteed: {cpu: 1}}}
            - {name: web, resources: {guaranteed: {cpu: 3}}}
nodes:
  - {id: n1, capacity: {cpu: 4}}
steps:
  - submit: {id: job, queue: batch, requests: [{resources: {cpu: 1}, count: 3, requeue: false}]}
  - request: {application: job, requests: [{id: driver, resources: {cpu: 1}, master: true}]}

  - snapshot
  - crash
  - restart

  - submit: {id: site, queue: web, requests: [{resources: {cpu: 1}, count: 3}]}
  - expect:
      containers: {driver: {state: allocated, master: true}}
      applications:
        job: {state: running, containers: {preempted: 3, allocated: 1}}
        site: {containers: {allocated: 3}}
