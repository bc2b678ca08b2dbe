"""Models a node's limit on attached volumes as one resource per CSI driver."""

from ..wire.quantities import Quantity
from .kube_cache import KubeCache
from .objects import Pod

_UNLIMITED = 1_000_000


def get_volume_limits(node_name: str, kube_cache: KubeCache) -> dict[str, Quantity]:
    csi_node = kube_cache.csi_nodes.get(node_name)
    limits = (
        {driver.name: driver.allocatable.count for driver in csi_node.spec.drivers or ()}
        if csi_node
        else {}
    )
    return {
        f"volumes/{name}": _UNLIMITED if limit is None else limit
        for name, limit in limits.items()
        if limit != 0
    }


def count_attachments(pod: Pod, kube_cache: KubeCache) -> dict[str, Quantity]:
    """Count the volumes of `pod` by driver. A shared volume conservatively counts for each pod."""
    counts: dict[str, int] = {}
    for claim in map(kube_cache.claims.get, set(pod.claim_keys)):
        volume = kube_cache.volumes.get(claim.spec.volume_name) if claim else None
        if volume and kube_cache.csi_driver_counts[driver := volume.spec.csi.driver]:
            counts[f"volumes/{driver}"] = counts.get(f"volumes/{driver}", 0) + 1
    return {**counts}
