"""Derives a pod's user, application, queue and gang sizes from its labels and annotations."""

from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..wire.requests import ApplicationSpec, RequestSpec
from . import ids
from .constraints import PodBlockedError
from .kube_cache import KubeCache
from .objects import Pod

MASTER_LABEL = "clew/master"

# Application tags by which the controller recognizes its applications after a restart.
CLUSTER_TAG = "kubernetes.cluster"
KEY_TAG = "kubernetes.key"
FIRST_POD_TAG = "kubernetes.first-pod"
GANGS_TAG = "kubernetes.gangs"


class ApplicationIdentity(Struct, frozen=True):
    """A pod's application, queue and user. Pods with equal `key` share a live application.

    Its field names are hashed into container ids, so renaming one resubmits every pending pod.
    """

    key: str
    name: str
    queue: str | None
    parent_queue: str
    user: str
    groups: tuple[str, ...]


class _UserInfo(Struct):
    user: Annotated[str, Meta(min_length=1)]
    groups: tuple[str, ...] | None = None


class _TaskGroup(Struct, rename="camel"):
    name: str
    min_member: Annotated[int, Meta(ge=1)]


def resolve_identity(pod: Pod, kube_cache: KubeCache, trust_user_info: bool) -> ApplicationIdentity:
    """Return the identity of `pod`.

    The key always includes the namespace, which the API server enforces, so labels cannot join
    another namespace's application.
    """
    namespace, annotations, queue = pod.metadata.namespace, pod.metadata.annotations, pod.queue
    user = f"system:serviceaccount:{namespace}:{pod.spec.service_account_name or 'default'}"
    groups = ("system:serviceaccounts", f"system:serviceaccounts:{namespace}")
    user_info = (
        _parse_user_info(annotations.user_info)
        if trust_user_info and annotations.user_info
        else None
    )
    if user_info:
        user, groups = user_info.user, (*(user_info.groups or ()), *groups)
    if name := pod.application:
        key = _compute_key(namespace, name, user_info and user)
    else:
        owner = pod.controller
        name = owner.name if owner else "autogen"
        key = _compute_key(namespace, owner and owner.uid, queue, user)
    namespace_object = kube_cache.namespaces.get(namespace)
    parent = namespace_object.metadata.annotations.parent_queue if namespace_object else ""
    return ApplicationIdentity(key, name, queue, parent, user, groups)


_compute_key = lru_cache(maxsize=4096)(ids.compute_digest)


def _parse_user_info(text: str) -> _UserInfo | None:
    try:
        return msgspec.json.decode(text, type=_UserInfo)
    except (msgspec.DecodeError, RecursionError):
        return None


def build_application_spec(
    identity: ApplicationIdentity,
    first_pod: Pod,
    cluster_id: str,
    partition: str,
    requests: list[RequestSpec],
) -> ApplicationSpec:
    """Build a new application's spec. With no `requests` it is forced, to adopt bound pods.

    Pod labels are never copied to tags, because tags affect queue placement.
    """
    namespace = first_pod.metadata.namespace
    tags = {"namespace": namespace, CLUSTER_TAG: cluster_id, KEY_TAG: identity.key}
    if identity.parent_queue:
        tags["namespace.parentqueue"] = identity.parent_queue
    if not requests or requests[0].master:
        tags[FIRST_POD_TAG] = first_pod.metadata.uid
    try:
        if sizes := parse_gang_sizes(first_pod.metadata.annotations.task_groups):
            groups = [_TaskGroup(name, size) for name, size in sizes.items()]
            tags[GANGS_TAG] = msgspec.json.encode(groups).decode()
    except PodBlockedError:
        # An invalid annotation blocks only the pods that are in a task group.
        pass
    return ApplicationSpec(
        id=ids.generate_application_id(namespace, identity.name),
        name=ids.sanitize_name(identity.name),
        queue=identity.queue,
        user=identity.user,
        groups=identity.groups,
        tags=tags,
        force=not requests,
        ends_with_master=False,
        partition=partition,
        requests=requests,
    )


def is_master(pod: Pod, first_pod_uid: str | None) -> bool:
    """Return whether `pod` is a master: by its label, or else as its application's first pod."""
    label = pod.metadata.labels.get(MASTER_LABEL)
    return pod.metadata.uid == first_pod_uid if label is None else label.lower() == "true"


def is_preemptible(pod: Pod, kube_cache: KubeCache) -> bool:
    allowed = pod.metadata.annotations.allow_preemption
    if not allowed and (
        priority_class := kube_cache.priority_classes.get(pod.spec.priority_class_name)
    ):
        allowed = priority_class.metadata.annotations.allow_preemption
    return allowed.lower() != "false"


@lru_cache(maxsize=256)
def parse_gang_sizes(task_groups: str) -> dict[str, int]:
    """Return `minMember` by task group name, from a task-groups annotation."""
    try:
        groups = msgspec.json.decode(task_groups or "[]", type=list[_TaskGroup])
    except (msgspec.DecodeError, RecursionError) as error:
        raise PodBlockedError("InvalidTaskGroups", f"the task-groups annotation: {error}") from None
    return {group.name: group.min_member for group in groups}
