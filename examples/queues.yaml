# A shared cluster for a production service, two research teams and everyone else.
# Check it with `clew config check`, and see docs/queue-file.md for every key.
partitions:
  - name: default
    nodesortpolicy:
      type: binpacking  # fill nodes, so that whole ones stay free for large jobs

    # Tried in order. An application that names no queue and matches none goes to root.default.
    placementrules:
      - name: provided
      # Each student gets a queue of their own, which is removed when it is idle.
      - name: user
        create: true
        parent: {name: fixed, value: root.students}
        filter: {groups: [students]}

    queues:
      - name: root
        # A grant covers everything below it, so root names only the operators.
        adminacl: " operators"  # users, a space, then groups: here, a group alone
        properties:
          application.sort.policy: fair-share  # inherited by every queue
        queues:
          - name: production
            submitacl: deploy sre
            resources:
              guaranteed: 40%  # of every resource, following the cluster's size
            properties:
              application.sort.policy: fifo
              preemption.policy: disabled  # never a victim
              preemption.delay: 5s  # and reclaims its guarantee quickly

          - name: research
            resources:
              guaranteed: 50%
            properties:
              runtime.default: 4h  # a time limit lets a job backfill
              runtime.max: 7d
              preemption.grace: 2m  # time to write a checkpoint
            queues:
              - name: vision
                submitacl: " vision"
                weight: 2  # twice the share of idle capacity
                resources:
                  guaranteed: 60%  # of research's guarantee
              - name: language
                submitacl: " language"
                resources:
                  guaranteed: 40%
                limits:
                  - limit: no one user takes every GPU
                    users: ["*"]
                    maxresources: {gpu: 16}

          - name: students
            parent: true
            submitacl: " students"
            resources:
              max: 20%
            childtemplate:
              maxapplications: 5
              resources:
                max: {cpu: 16, memory: 64Gi, gpu: 1}

          - name: default
            submitacl: "*"
            resources:
              guaranteed: {cpu: 10%, memory: 10%}
              max: {gpu: 0}  # zero means zero
