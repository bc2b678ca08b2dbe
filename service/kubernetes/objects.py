"""The fields of Kubernetes objects that scheduling needs. The decoder skips all others."""

from msgspec import Struct, field

from ...events.specs import Effect

_YUNIKORN = "yunikorn.apache.org/"

# The namespace, the application id or owner uid, and the task group's name.
TaskGroupKey = tuple[str, str, str]


class KubeStruct(Struct, frozen=True, rename="camel", gc=False):
    """The base of all these structs, whose fields have the Kubernetes API's names."""


class Annotations(KubeStruct, frozen=True):
    application: str = field(default="", name=f"{_YUNIKORN}app-id")
    queue: str = field(default="", name=f"{_YUNIKORN}queue")
    parent_queue: str = field(default="", name=f"{_YUNIKORN}parentqueue")
    user_info: str = field(default="", name=f"{_YUNIKORN}user.info")
    task_groups: str = field(default="", name=f"{_YUNIKORN}task-groups")
    task_group: str = field(default="", name=f"{_YUNIKORN}task-group-name")
    allow_preemption: str = field(default="", name=f"{_YUNIKORN}allow-preemption")


class OwnerReference(KubeStruct, frozen=True):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class ObjectMeta(KubeStruct, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: Annotations = Annotations()
    owner_references: tuple[OwnerReference, ...] = ()


class KubeObject(KubeStruct, frozen=True):
    metadata: ObjectMeta


class SelectorRequirement(KubeStruct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class NodeSelectorTerm(KubeStruct, frozen=True):
    match_expressions: tuple[SelectorRequirement, ...] = ()
    match_fields: tuple[SelectorRequirement, ...] = ()


class NodeSelector(KubeStruct, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] | None = None


class LabelSelector(KubeStruct, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[SelectorRequirement, ...] = ()


class PodAffinityTerm(KubeStruct, frozen=True):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(KubeStruct, frozen=True):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)


class PodAffinity(KubeStruct, frozen=True):
    required: tuple[PodAffinityTerm, ...] = field(default=(), name=_REQUIRED)


class Affinity(KubeStruct, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class TopologySpreadConstraint(KubeStruct, frozen=True):
    when_unsatisfiable: str = ""


class PodToleration(KubeStruct, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: Effect | None = None


class ResourceRequests(KubeStruct, frozen=True):
    requests: dict[str, str] = {}


class ContainerPort(KubeStruct, frozen=True):
    host_port: int = 0


class PodContainer(KubeStruct, frozen=True):
    name: str = ""
    resources: ResourceRequests = ResourceRequests()
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""


class ClaimReference(KubeStruct, frozen=True):
    claim_name: str = ""


class PodVolume(KubeStruct, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimReference | None = None
    ephemeral: KubeStruct | None = None
    # Disks that pods on one node may not share.
    gce_persistent_disk: KubeStruct | None = None
    aws_elastic_block_store: KubeStruct | None = None
    iscsi: KubeStruct | None = None
    rbd: KubeStruct | None = None


class PodSpec(KubeStruct, frozen=True):
    scheduler_name: str = ""
    node_name: str = ""
    service_account_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    termination_grace_period_seconds: int = 30
    containers: tuple[PodContainer, ...] = ()
    init_containers: tuple[PodContainer, ...] = ()
    resources: ResourceRequests = ResourceRequests()
    overhead: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[PodToleration, ...] = ()
    topology_spread_constraints: tuple[TopologySpreadConstraint, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    resource_claims: tuple[KubeStruct, ...] = ()
    scheduling_gates: tuple[KubeStruct, ...] = ()


class ContainerStateTerminated(KubeStruct, frozen=True):
    exit_code: int = 0


class PodContainerState(KubeStruct, frozen=True):
    terminated: ContainerStateTerminated = ContainerStateTerminated()


class PodContainerStatus(KubeStruct, frozen=True):
    name: str = ""
    state: PodContainerState = PodContainerState()
    allocated_resources: dict[str, str] = {}
    resources: ResourceRequests | None = None


class PodCondition(KubeStruct, frozen=True):
    type: str = ""
    reason: str = ""
    message: str = ""


class PodStatus(KubeStruct, frozen=True):
    phase: str = ""
    reason: str = ""
    resize: str = ""
    conditions: tuple[PodCondition, ...] = ()
    container_statuses: tuple[PodContainerStatus, ...] = ()
    init_container_statuses: tuple[PodContainerStatus, ...] = ()

    def get_condition(self, type: str) -> PodCondition:
        for condition in self.conditions:
            if condition.type == type:
                return condition
        return PodCondition()


class Pod(KubeObject, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_pending(self) -> bool:
        """Whether the pod still needs a node. This is narrower than the phase `Pending`."""
        return not (self.spec.node_name or self.metadata.deletion_timestamp or self.has_ended)

    @property
    def controller(self) -> OwnerReference | None:
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    @property
    def application(self) -> str | None:
        labels = self.metadata.labels
        return (
            labels.get(f"{_YUNIKORN}app-id")
            or self.metadata.annotations.application
            or labels.get("applicationId")
            or labels.get("spark-app-selector")
        )

    @property
    def queue(self) -> str | None:
        labels, annotated = self.metadata.labels, self.metadata.annotations.queue
        return labels.get(f"{_YUNIKORN}queue") or annotated or labels.get("queue") or None

    @property
    def task_group_key(self) -> TaskGroupKey | None:
        """The key that the pods of one gang share, or None if the pod is in no task group."""
        if not (name := self.metadata.annotations.task_group):
            return None
        return (
            self.metadata.namespace,
            self.application or (self.controller or OwnerReference()).uid,
            name,
        )

    @property
    def claim_keys(self) -> list[str]:
        """The PersistentVolumeClaims that the pod mounts, each as `NAMESPACE/NAME`."""
        namespace = self.metadata.namespace
        return [
            f"{namespace}/{claim.claim_name}" if claim else f"{self.namespaced_name}-{volume.name}"
            for volume in self.spec.volumes
            if (claim := volume.persistent_volume_claim) or volume.ephemeral
        ]

    @property
    def namespaced_name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def api_path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"


class NodeTaint(KubeStruct, frozen=True):
    key: str
    effect: Effect
    value: str = ""


class KubeNodeSpec(KubeStruct, frozen=True):
    unschedulable: bool = False
    taints: tuple[NodeTaint, ...] = ()


class KubeNodeStatus(KubeStruct, frozen=True):
    allocatable: dict[str, str] = {}


class KubeNode(KubeObject, frozen=True):
    spec: KubeNodeSpec = KubeNodeSpec()
    status: KubeNodeStatus = KubeNodeStatus()


class ClaimSpec(KubeStruct, frozen=True):
    volume_name: str = ""
    access_modes: tuple[str, ...] = ()


class ClaimStatus(KubeStruct, frozen=True):
    phase: str = ""


class PersistentVolumeClaim(KubeObject, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()


class VolumeAffinity(KubeStruct, frozen=True):
    required: NodeSelector | None = None


class CsiSource(KubeStruct, frozen=True):
    driver: str = ""


class VolumeSpec(KubeStruct, frozen=True):
    csi: CsiSource = CsiSource()
    node_affinity: VolumeAffinity = VolumeAffinity()


class PersistentVolume(KubeObject, frozen=True):
    spec: VolumeSpec = VolumeSpec()


class VolumeLimit(KubeStruct, frozen=True):
    count: int | None = None


class CsiNodeDriver(KubeStruct, frozen=True):
    name: str
    allocatable: VolumeLimit = VolumeLimit()


class CsiNodeSpec(KubeStruct, frozen=True):
    drivers: tuple[CsiNodeDriver, ...] | None = None


class CsiNode(KubeObject, frozen=True):
    spec: CsiNodeSpec = CsiNodeSpec()
