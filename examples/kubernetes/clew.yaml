# The service and the controller in one pod, talking over loopback. Apply rbac.yaml first, make the
# secret `clew`, and set both images to one that has Clew installed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: clew
  namespace: clew
data:
  queues.yaml: |
    partitions:
      - name: default
        placementrules:
          - name: tag
            value: namespace
            create: true
        queues:
          - name: root
            submitacl: " system:serviceaccounts"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: clew
  namespace: clew
spec:
  # A StatefulSet never runs two copies of one pod.
  replicas: 1
  selector:
    matchLabels: {app: clew}
  template:
    metadata:
      labels: {app: clew}
    spec:
      serviceAccountName: clew
      priorityClassName: system-cluster-critical
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        fsGroup: 7420
        # Otherwise each start would open the log's files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: clew:1.0.0
          command: [clew, serve, --data, /data/clew, --config, /etc/clew/queues.yaml]
          env:
            - name: CLEW_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: clew, key: token}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: queues, mountPath: /etc/clew}
        - name: bridge
          image: clew:1.0.0
          command: [clew, kubernetes, --url, "http://127.0.0.1:7420", --retry-for, "30"]
          env:
            - name: CLEW_TOKEN
              valueFrom:
                secretKeyRef: {name: clew, key: token}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext: *confined
      volumes:
        - name: queues
          configMap: {name: clew}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
