# Packs nodes, so that few GPUs are stranded.
partitions:
  - nodesortpolicy: {type: binpacking}
    queues:
      - name: default
        submitacl: "*"
