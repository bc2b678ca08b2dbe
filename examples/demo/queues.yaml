# Two teams share eight cores. The delays are short, to keep the demo short.
partitions:
  - name: default
    queues:
      - name: root
        properties: {reservation.delay: 1s, preemption.delay: 2s, preemption.grace: 1s}
        queues:
          - {name: research, resources: {guaranteed: {cpu: 2}}}
          - {name: product, resources: {guaranteed: {cpu: 6}}}
