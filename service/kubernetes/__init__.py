"""The Kubernetes controller: schedules pods with Clew, through Clew's public API only.

It is level-triggered and stores no state. `controller` runs the reconcile loop:

- `kube_cache` (one `informer` per resource type, over `kube_client`) and `clew_cache` mirror the
  two systems, and add the keys of changed objects to the `work_queue`.
- `reconciler` compares the caches for those keys and builds a `plan`. It translates Kubernetes
  `objects` with `pod_requests`, `applications`, `constraints`, `resources`, `volumes`, `nodes` and
  `ids`.
- `plan_executor` applies the plan to Clew. `binder`, `evictor` and `status_updater` apply it to
  Kubernetes. `pod_backoff` delays the retry of a rejected pod.

`credentials` and `kubeconfig` authenticate to the API server.
"""
