# First come, first served, with backfilling behind a reservation.
partitions:
  - queues:
      - name: default
        submitacl: "*"
        properties:
          application.sort.policy: fifo
