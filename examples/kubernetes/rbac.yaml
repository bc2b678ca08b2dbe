# All that `clew kubernetes` may do. It cannot create or delete a pod, change a node or read a secret.
apiVersion: v1
kind: Namespace
metadata:
  name: clew
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: clew
  namespace: clew
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clew
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes, namespaces, persistentvolumes, persistentvolumeclaims]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clew
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: clew
subjects:
  - kind: ServiceAccount
    name: clew
    namespace: clew
