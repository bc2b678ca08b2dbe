# While the log cannot be written, writes are rejected and have no effect. Reads still succeed.
name: A full disk rejects writes and loses no data
nodes:
  - {id: n1, capacity: {cpu: 4}}
steps:
  - submit: {id: before, requests: [{id: worker, resources: {cpu: 1}}]}
  - disk: full
  - submit: &during {id: during, requests: [{resources: {cpu: 1}}]}
    refused: 503
  - expect:
      applications: {before: running, during: absent}

  - disk: free
  - submit: *during
  - expect:
      cluster: {allocated: {cpu: 2}}
