"""Translates a Kubernetes node to a Clew `NodeSpec`."""

from msgspec.structs import replace

from ...events.specs import Taint
from ..wire.requests import NodeSpec
from .kube_cache import KubeCache
from .objects import KubeNode
from .resources import convert_quantities
from .volumes import get_volume_limits

# Kubernetes label and taint keys cannot contain a colon, so its users cannot set these.
# `CLUSTER_KEY` is both a taint, which keeps other workloads off the node, and a label, which pods'
# requests select.
CLUSTER_KEY = "kubernetes:cluster"
NODE_NAME_KEY = "kubernetes:name"

_CORDON_TAINT = Taint("node.kubernetes.io/unschedulable")


def build_node_spec(node: KubeNode, kube_cache: KubeCache, partition: str) -> NodeSpec:
    taints = [Taint(taint.key, taint.value, taint.effect) for taint in node.spec.taints]
    # A cordon is a taint and not a drain, since a pod may tolerate it.
    if node.spec.unschedulable and _CORDON_TAINT not in taints:
        taints.append(_CORDON_TAINT)
    name = node.metadata.name
    return NodeSpec(
        id=name,
        capacity=convert_quantities(node.status.allocatable) | get_volume_limits(name, kube_cache),
        labels=node.metadata.labels | {NODE_NAME_KEY: name, CLUSTER_KEY: kube_cache.cluster_id},
        partition=partition,
        taints=(Taint(CLUSTER_KEY, kube_cache.cluster_id), *taints),
        confirms=True,
    )


def build_unschedulable_spec(spec: NodeSpec) -> NodeSpec:
    """Return `spec` without labels, so that it accounts for bound pods but matches no request."""
    capacity = {name: spec.capacity.get(name, 0) for name in ("cpu", "memory", "gpu", "pods")}
    return replace(spec, capacity=capacity, labels={}, taints=spec.taints[:1])
