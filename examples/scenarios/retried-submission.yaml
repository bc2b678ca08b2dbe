# A client that gets no reply cannot know whether its write was committed. Submissions are
# idempotent, so a retry is safe in both cases.
name: A retried submission creates one application
nodes:
  - {id: n1, capacity: {cpu: 4}}
steps:
  # Crash before the commit: the retry creates the application.
  - submit: &first {id: first, requests: [{resources: {cpu: 1}}]}
    crash: before-commit
  - restart
  - expect:
      applications: {first: absent}
  - submit: *first

  # Crash after the commit: the retry gets the stored reply. A submission without an `id` needs an
  # idempotency `key`.
  - submit: &second {name: second, requests: [{id: worker, resources: {cpu: 1}}]}
    key: nightly-42
    crash: after-commit
  - restart
  - submit: *second
    key: nightly-42
    reply: {containers: [worker]}

  # Reusing an `id` or a `key` with a different body is a conflict.
  - submit: {id: first, requests: [{resources: {cpu: 2}}]}
    refused: 409
  - submit: {name: third}
    key: nightly-42
    refused: 409
  - expect:
      cluster: {allocated: {cpu: 2}}
      events:
        - {type: application.submitted, count: 2}
