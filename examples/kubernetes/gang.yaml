# Four pods that start together or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  namespace: default
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      labels:
        yunikorn.apache.org/app-id: train
      annotations:
        yunikorn.apache.org/task-group-name: workers
        yunikorn.apache.org/task-groups: '[{"name": "workers", "minMember": 4}]'
    spec:
      schedulerName: clew
      restartPolicy: Never
      containers:
        - name: worker
          image: busybox
          command: [sleep, "60"]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
