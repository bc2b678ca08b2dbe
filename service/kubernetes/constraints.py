"""Translates a pod's hard scheduling constraints to Clew's. Clew selects the node."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, product
from typing import cast

from ...events.specs import Operator, Requirement, Toleration
from ..wire.label_matching import matches_labels
from .kube_cache import KubeCache
from .nodes import CLUSTER_KEY, NODE_NAME_KEY
from .objects import (
    LabelSelector,
    NodeSelector,
    PersistentVolume,
    Pod,
    PodAffinityTerm,
    PodToleration,
    SelectorRequirement,
)

# A node matches if it meets every requirement of at least one term.
AffinityTerms = tuple[tuple[Requirement, ...], ...]

_MAX_AFFINITY_TERMS = 256
_MATCH_NO_NODE: AffinityTerms = ((Requirement(NODE_NAME_KEY, "DoesNotExist"),),)
# Older volumes declare their zone and region with these labels. A node may have either label of a
# pair.
_ZONE_LABELS = [
    (f"topology.kubernetes.io/{level}", f"failure-domain.beta.kubernetes.io/{level}")
    for level in ("zone", "region")
]


class PodBlockedError(Exception):
    """A pod cannot be submitted to Clew at present. `reason` is for its PodScheduled condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def check_supported(pod: Pod) -> None:
    """Raise `PodBlockedError` if `pod` has a hard constraint that Clew cannot enforce."""
    spec = pod.spec
    used = {
        "required pod affinity": spec.affinity.pod_affinity.required,
        "required pod anti-affinity": spec.affinity.pod_anti_affinity.required,
        "topology spread with DoNotSchedule": any(
            spread.when_unsatisfiable != "ScheduleAnyway"
            for spread in spec.topology_spread_constraints
        ),
        "resource claims": spec.resource_claims,
        "disks that are attached without a claim": any(
            v.gce_persistent_disk or v.aws_elastic_block_store or v.iscsi or v.rbd
            for v in spec.volumes
        ),
    }
    if features := [feature for feature, is_used in used.items() if is_used]:
        raise _build_unsupported_error(", ".join(features))


def _build_unsupported_error(feature: str) -> PodBlockedError:
    return PodBlockedError(
        "Unsupported", f"Clew does not support {feature}, so it will not bind this pod"
    )


@lru_cache(maxsize=256)
def convert_tolerations(pod_tolerations: tuple[PodToleration, ...]) -> tuple[Toleration, ...]:
    """Convert `pod_tolerations`. Dropping an unsupported operator can only exclude nodes."""
    converted = (
        Toleration(
            toleration.key, toleration.operator or "Equal", toleration.value, toleration.effect
        )
        for toleration in pod_tolerations
        if toleration.operator == "Exists"
        or toleration.operator == "Equal"
        or toleration.operator == ""
    )
    return (Toleration(CLUSTER_KEY, "Exists"), *converted)


def build_node_affinity(pod: Pod, kube_cache: KubeCache) -> AffinityTerms:
    """Intersect the node affinity of `pod`, its volumes' topology and others' anti-affinity."""
    constraints = [_convert_node_selector(pod.spec.affinity.node_affinity.required)]
    for claim in pod.claim_keys:
        volume = _get_bound_volume(claim, kube_cache)
        constraints += [
            _convert_node_selector(volume.spec.node_affinity.required),
            *_build_zone_constraints(volume),
        ]
    if excluded_domains := _build_anti_affinity_requirements(pod, kube_cache):
        constraints.append((excluded_domains,))
    constraints = [alternatives for alternatives in dict.fromkeys(constraints) if alternatives]
    if not constraints:
        return ()
    if math.prod(map(len, constraints)) > _MAX_AFFINITY_TERMS:
        raise _build_unsupported_error(
            f"over {_MAX_AFFINITY_TERMS} combinations of node affinity terms"
        )
    return tuple(tuple(chain(*combination)) for combination in product(*constraints))


def _convert_node_selector(selector: NodeSelector | None) -> AffinityTerms:
    if selector is None:
        return ()
    converted_terms = (
        (
            *(
                _convert_expression(expression.key, expression)
                for expression in term.match_expressions
            ),
            # The only field that can be matched is the node's name.
            *(_convert_expression(NODE_NAME_KEY, expression) for expression in term.match_fields),
        )
        for term in selector.node_selector_terms or ()
    )
    # In Kubernetes an empty term matches no node.
    return tuple(filter(None, converted_terms)) or _MATCH_NO_NODE


def _convert_expression(key: str, expression: SelectorRequirement) -> Requirement:
    return Requirement(key, cast(Operator, expression.operator), tuple(sorted(expression.values)))


def _get_bound_volume(claim_key: str, kube_cache: KubeCache) -> PersistentVolume:
    """Return the volume that is bound to the claim `claim_key`, or raise `PodBlockedError`."""

    def build_error(problem: str) -> PodBlockedError:
        return PodBlockedError(
            "WaitingForVolume", f"persistentvolumeclaim {claim_key.split('/')[1]} {problem}"
        )

    claim = kube_cache.claims.get(claim_key)
    if claim is None:
        raise build_error("does not exist")
    if claim.metadata.deletion_timestamp:
        raise build_error("is being deleted")
    if "ReadWriteOncePod" in claim.spec.access_modes:
        raise _build_unsupported_error("claims that are ReadWriteOncePod")
    if claim.status.phase != "Bound":
        raise build_error(
            "is not bound, and Clew does not bind claims that wait for a first consumer"
        )
    if claim.spec.volume_name not in kube_cache.volumes:
        raise build_error(f"is bound to {claim.spec.volume_name}, which does not exist")
    return kube_cache.volumes[claim.spec.volume_name]


def _build_zone_constraints(volume: PersistentVolume) -> Iterator[AffinityTerms]:
    """Yield a constraint per zone label of `volume`. A node with no zone labels matches each."""
    for keys in _ZONE_LABELS:
        for value in filter(None, map(volume.metadata.labels.get, keys)):
            in_zone_terms = ((Requirement(key, "In", tuple(value.split("__"))),) for key in keys)
            yield (
                *in_zone_terms,
                tuple(Requirement(key, "DoesNotExist") for key in chain(*_ZONE_LABELS)),
            )


def _build_anti_affinity_requirements(pod: Pod, kube_cache: KubeCache) -> tuple[Requirement, ...]:
    """Return requirements that exclude the topology domains where anti-affinity rejects `pod`."""
    domains: dict[str, set[str]] = {}
    for other in kube_cache.find_anti_affinity_candidates(pod):
        node = kube_cache.nodes.get(other.spec.node_name)
        for term in other.spec.affinity.pod_anti_affinity.required:
            domain = node.metadata.labels.get(term.topology_key) if node else None
            if domain is not None and _term_matches_pod(term, other, pod, kube_cache):
                domains.setdefault(term.topology_key, set()).add(domain)
    return tuple(Requirement(key, "NotIn", tuple(sorted(domains[key]))) for key in sorted(domains))


def _term_matches_pod(term: PodAffinityTerm, owner: Pod, pod: Pod, kube_cache: KubeCache) -> bool:
    namespace = pod.metadata.namespace
    if term.namespace_selector is None:
        namespace_matches = namespace in (term.namespaces or (owner.metadata.namespace,))
    elif namespace in term.namespaces or namespace not in kube_cache.namespaces:
        namespace_matches = True
    else:
        namespace_matches = _selector_matches(
            term.namespace_selector, kube_cache.namespaces[namespace].metadata.labels
        )
    return namespace_matches and _selector_matches(term.label_selector, pod.metadata.labels)


def _selector_matches(selector: LabelSelector | None, labels: Mapping[str, str]) -> bool:
    return (
        selector is not None
        and selector.match_labels.items() <= labels.items()
        and all(
            matches_labels(_convert_expression(expression.key, expression), labels)
            for expression in selector.match_expressions
        )
    )
