# Small and short jobs first, with aging so that large ones still start.
partitions:
  - queues:
      - name: default
        submitacl: "*"
        properties:
          application.sort.policy: short-first
