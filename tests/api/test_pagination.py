"""A list has one row for each live object, whatever was removed or added again."""

import pytest


def list_node_ids(service, query):
    ids, cursor = [], ""
    while cursor is not None:
        page = service.send_request(
            "GET", f"/v1/nodes?{query}" + (cursor and f"&cursor={cursor}")
        ).json
        ids += [node["id"] for node in page["items"]]
        cursor = page["next"]
    return ids


@pytest.mark.parametrize("query", ["limit=100", "limit=1", "state=active", "partition=default"])
def test_node_that_is_registered_again_is_listed_once(shared_service, query):
    client = shared_service.create_client()
    stable_ids = [f"stable{index}" for index in range(4)]
    client.register_nodes({"id": id, "capacity": {"cpu": 1}} for id in stable_ids)
    for _ in range(3):
        client.register_node({"id": "p1", "capacity": {"cpu": 1}})
        assert list_node_ids(shared_service, query) == [*stable_ids, "p1"]
        client.remove_node("p1")
        assert list_node_ids(shared_service, query) == stable_ids
