"""Which pending pods each change enqueues. Enqueueing all of them would take quadratic time."""

from itertools import count

import msgspec
import pytest

from clew.service.kubernetes.constraints import build_node_affinity
from clew.service.kubernetes.kube_cache import KubeCache
from clew.service.kubernetes.work_queue import WorkQueue
from tests.kubernetes.control_plane import build_node, build_pod

YUNIKORN = "yunikorn.apache.org/"


class FakeKubeClient:
    """Serves list requests from memory to a `KubeCache`."""

    def __init__(self):
        self.items, self._versions = {}, count(1)
        self.work_queue = WorkQueue()
        self.kube_cache = KubeCache(self, "clew", self.work_queue)

    async def send_request(self, method, path, query):
        items = [*self.items.get(path.rpartition("/")[2], {}).values()]
        return msgspec.json.encode({"metadata": {"resourceVersion": "1"}, "items": items})

    async def put_objects(self, kind, *items):
        """Store `items`, relist, and return the names of the enqueued pods."""
        for item in items:
            name = item["metadata"]["name"]
            metadata = {key: value for key, value in item["metadata"].items() if value}
            metadata |= {"uid": name, "resourceVersion": str(next(self._versions))}
            self.items.setdefault(kind, {})[name] = item | {"metadata": metadata}
        self.work_queue.pods.clear()
        self.work_queue.groups.clear()
        await self.kube_cache.list_objects()
        return set(self.work_queue.pods)


def build_selector(operator, *values):
    return {"matchExpressions": [{"key": "app", "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("selector", "expected_enqueued", "expected_excluded"),
    [
        ({"matchLabels": {"app": "a"}}, "a", "a"),
        ({"matchLabels": {"app": "a", "tier": "web"}}, "a", ""),
        (build_selector("In", "a", "b"), "ab", "ab"),
        (build_selector("NotIn", "a"), "abc", "bc"),
        ({}, "abc", "abc"),
        (None, "", ""),
    ],
)
async def test_anti_affinity_change_enqueues_the_selected_pods(
    selector, expected_enqueued, expected_excluded
):
    fake_client = FakeKubeClient()
    await fake_client.put_objects("nodes", build_node("n", labels={"zone": "1"}))
    await fake_client.put_objects(
        "pods", *(build_pod(name, "ns", labels={"app": name}) for name in "abc")
    )
    terms = [{"topologyKey": "zone", "labelSelector": selector}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    anti_affinity_pod = build_pod("z", "ns", nodeName="n", affinity=affinity)

    def get_excluded_pods():
        return "".join(
            name
            for name in "abc"
            if build_node_affinity(fake_client.kube_cache.pods[name], fake_client.kube_cache)
        )

    assert await fake_client.put_objects("pods", anti_affinity_pod) == {"z", *expected_enqueued}
    assert get_excluded_pods() == expected_excluded
    assert await fake_client.put_objects("nodes", build_node("n", labels={"zone": "2"})) == {
        "z",
        *expected_enqueued,
    }
    assert await fake_client.put_objects(
        "pods", anti_affinity_pod | {"status": {"phase": "Failed"}}
    ) == {
        "z",
        *expected_enqueued,
    }
    assert get_excluded_pods() == ""


async def test_claim_or_volume_change_enqueues_the_pods_that_mount_it():
    fake_client = FakeKubeClient()
    mounts = {name: [{"persistentVolumeClaim": {"claimName": name}}] for name in "ab"}
    await fake_client.put_objects(
        "pods", *(build_pod(name, "ns", volumes=mounts[name]) for name in mounts)
    )
    claim = {"metadata": {"name": "a", "namespace": "ns"}, "spec": {"volumeName": "disk"}}

    assert await fake_client.put_objects("persistentvolumeclaims", claim) == {"a"}
    revision = fake_client.kube_cache.revision
    assert await fake_client.put_objects("persistentvolumes", {"metadata": {"name": "disk"}}) == {
        "a"
    }
    assert fake_client.kube_cache.revision > revision


async def test_task_group_is_enqueued_only_when_membership_changes():
    fake_client = FakeKubeClient()
    a, b = (
        build_pod(
            name,
            "ns",
            labels={"applicationId": name},
            annotations={f"{YUNIKORN}task-group-name": "w"},
        )
        for name in "ab"
    )
    await fake_client.put_objects("pods", a, b)

    assert not await fake_client.put_objects(
        "pods", a | {"status": {"conditions": [{"type": "PodScheduled"}]}}
    )
    await fake_client.put_objects("pods", a | {"spec": a["spec"] | {"nodeName": "n"}})
    assert not fake_client.work_queue.groups
    await fake_client.put_objects("pods", b | {"status": {"phase": "Failed"}})
    assert fake_client.work_queue.groups == {("ns", "b", "w")}
