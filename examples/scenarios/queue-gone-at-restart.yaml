# Recovery does not validate past events against the current queue file. A queue that is removed
# from the file keeps its applications, rejects new ones, and is deleted when it is empty.
name: An application's queue is removed from the file at restart
config:
  partitions: [{queues: [{name: old}, {name: new}]}]
nodes:
  - {id: n1, capacity: {cpu: 4}}
steps:
  - submit: {id: existing-job, queue: old, requests: [{id: worker, resources: {cpu: 2}}]}

  - restart:
      config:
        partitions: [{queues: [{name: new}]}]
  - expect:
      containers: {worker: {state: allocated, queue: root.old}}
      queues: {root.old: {state: draining, allocated: {cpu: 2}}}

  - submit: {id: new-job, queue: old, requests: [{resources: {cpu: 1}}]}
    refused: root.old is draining

  - release: worker
  - expect:
      applications: {existing-job: {state: succeeded, queue: root.old}}
      queues: {root.old: absent}
