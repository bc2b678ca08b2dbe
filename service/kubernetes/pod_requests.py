"""Translates a pending pod to a request for one Clew container."""

from msgspec import Struct

from ..wire.requests import RequestSpec
from . import constraints, ids
from .applications import ApplicationIdentity, is_preemptible, resolve_identity
from .kube_cache import KubeCache
from .nodes import CLUSTER_KEY
from .objects import Pod
from .resources import compute_pod_resources, get_host_ports
from .settings import ControllerSettings
from .volumes import count_attachments


class PodRequest(Struct, gc=False):
    """A pending pod, with the application identity and the request that it translates to."""

    pod: Pod
    identity: ApplicationIdentity
    # `id`, `gang` and `master` are set just before it is sent.
    spec: RequestSpec
    # The hash of `identity` and `spec`. A container that was requested with another hash is
    # outdated.
    spec_hash: str
    # `KubeCache.revision` when this was built.
    revision: int

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid


def build_pod_request(pod: Pod, kube_cache: KubeCache, settings: ControllerSettings) -> PodRequest:
    """Translate `pod`, or raise `PodBlockedError` if it cannot be submitted at present."""
    spec = pod.spec
    if spec.scheduling_gates:
        raise constraints.PodBlockedError("SchedulingGated", "")
    constraints.check_supported(pod)
    request = RequestSpec(
        resources=compute_pod_resources(pod) | count_attachments(pod, kube_cache),
        priority=spec.priority,
        node_selector={**spec.node_selector, CLUSTER_KEY: kube_cache.cluster_id},
        node_affinity=constraints.build_node_affinity(pod, kube_cache),
        tolerations=constraints.convert_tolerations(spec.tolerations),
        ports=get_host_ports(pod),
        preemptible=is_preemptible(pod, kube_cache),
        preempts=spec.preemption_policy != "Never",
        # The controller has an admin's token, but the pod must not get an admin's privileges.
        privileged=False,
        # Replacing an evicted pod is up to its workload controller.
        requeue=False,
    )
    identity = resolve_identity(pod, kube_cache, settings.trust_user_info)
    return PodRequest(
        pod, identity, request, ids.compute_digest(identity, request), kube_cache.revision
    )
