"""Node sort keys."""

import pytest

from clew.service.scheduling.nodes.scoring import NodeScorer


@pytest.mark.parametrize(
    ("is_binpacking", "expected"),
    [(False, ["large", "small", "quarter", "half"]), (True, ["half", "quarter", "small", "large"])],
)
def test_nodes_sort_by_utilization_and_then_by_registration_or_size(
    harness, is_binpacking, expected
):
    scheduler_nodes = [
        harness.register_node(node_id, cpu)
        for node_id, cpu in [("half", 2), ("quarter", 8), ("large", 8), ("small", 2)]
    ]
    harness.submit_container(cpu=1, node="half")
    harness.submit_container(cpu=2, node="quarter")
    scorer = NodeScorer({}, harness.cluster.resource_registry, is_binpacking=is_binpacking)

    assert [item.node.id for item in sorted(scheduler_nodes, key=scorer.compute_key)] == expected
