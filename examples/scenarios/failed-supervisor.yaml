- name: A job whose supervisor is killed is rerun only if it has retries
  agents:
    - {id: n1, capacity: {cpu: 1}}
  steps:
    - submit: {id: job, requests: [{resources: {cpu: 1}, command: [sleep, "60"]}]}
    - expect: {containers: {job/1: running}}
    - kill: {supervisor: n1}
    - expect:
        applications: {job: failed}
        containers: {job/1: lost, "job/1#2": absent}

- name: A node whose supervisor is stalled gets no work
  agents:
    - {id: n1, capacity: {cpu: 1}}
  steps:
    - stall: {supervisor: n1}
    - submit: {id: job, requests: [{resources: {cpu: 1}, command: ["true"]}]}
    - advance: 3s
    - expect: {applications: {job: {containers: {pending: 1}}}}
    - recover: n1
    - expect: {applications: {job: succeeded}}
