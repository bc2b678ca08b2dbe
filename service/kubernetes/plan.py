"""The actions that one reconcile cycle must apply to Clew and to Kubernetes."""

from typing import NamedTuple

from msgspec import Struct

from ..wire.requests import AdoptionSpec, ForeignReport, NodeSpec
from .applications import ApplicationIdentity
from .clew_cache import CachedContainer
from .objects import Pod
from .pod_requests import PodRequest


class ReleaseOptions(NamedTuple):
    """The keyword arguments of the client's `release`."""

    message: str
    exit_code: int | None = None
    signalled: bool = True
    cancelled: bool = True


class PodAdoption(Struct):
    """A bound pod for which Clew has no matching container."""

    pod: Pod
    identity: ApplicationIdentity
    # `application` and `master` are set when it is sent.
    spec: AdoptionSpec


class PendingCondition(Struct, frozen=True):
    """The desired PodScheduled condition of a pending pod."""

    reason: str
    message: str
    # If set, no patch is sent while the pod's condition has this reason and message prefix.
    message_prefix: str | None = None
    # Also set the pod's phase to Failed.
    is_final: bool = False


class ReconcilePlan(Struct):
    """The output of `Reconciler.build_plan`."""

    # Actions for Clew, in execution order: resources in use are recorded before any are released or
    # requested.
    unschedulable_nodes: list[NodeSpec] = []
    foreign_to_put: list[ForeignReport] = []
    adoptions: list[PodAdoption] = []
    nodes_to_register: list[NodeSpec] = []
    nodes_to_remove: list[str] = []
    containers_to_start: list[str] = []
    releases: dict[ReleaseOptions, list[str]] = {}
    foreign_to_remove: list[ForeignReport] = []
    # Each unit, a single pod or a gang, is submitted atomically.
    request_units: list[list[PodRequest]] = []

    # Actions for Kubernetes, by pod uid. They supersede earlier plans' actions for
    # `reconciled_pods`.
    reconciled_pods: set[str] = set()
    bindings: dict[str, CachedContainer] = {}
    evictions: dict[str, CachedContainer] = {}
    pending: dict[str, CachedContainer] = {}
    conditions: dict[str, PendingCondition] = {}

    @property
    def writes_to_clew(self) -> bool:
        nodes = self.nodes_to_register or self.nodes_to_remove
        foreign = self.foreign_to_put or self.foreign_to_remove
        return bool(
            nodes
            or foreign
            or self.adoptions
            or self.containers_to_start
            or self.releases
            or self.request_units
        )

    def add_releases(self, containers: list[CachedContainer], options: ReleaseOptions) -> None:
        if containers:
            self.releases.setdefault(options, []).extend(container.id for container in containers)
