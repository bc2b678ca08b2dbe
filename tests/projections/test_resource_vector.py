"""Arithmetic on packed vectors matches the same arithmetic on lists."""

import hypothesis.strategies as st
from hypothesis import given

from clew.projections import resource_vector
from clew.projections.resource_vector import ResourceRegistry, ResourceRequirement

# Up to the maximum amount multiplied by the maximum number of containers.
amounts = st.sampled_from([0, 0, 1, 999, 1000, 2**53 * 1000 * 2**21]) | st.integers(0, 2**64)
amount_lists = st.lists(amounts, min_size=5, max_size=5)


def pack_amounts(values):
    return resource_vector.pack_vector(enumerate(values))


@given(amount_lists, amount_lists)
def test_vector_operations_are_elementwise(a, b):
    pairs = list(zip(a, b, strict=True))

    assert resource_vector.subtract_saturating(pack_amounts(a), pack_amounts(b)) == pack_amounts(
        max(0, x - y) for x, y in pairs
    )
    assert resource_vector.get_elementwise_max(pack_amounts(a), pack_amounts(b)) == pack_amounts(
        map(max, pairs)
    )
    assert resource_vector.get_elementwise_min(pack_amounts(a), pack_amounts(b)) == pack_amounts(
        map(min, pairs)
    )
    assert resource_vector.has_capacity(pack_amounts(a), pack_amounts(b)) == all(
        x >= y for x, y in pairs
    )
    assert resource_vector.list_resource_indexes(
        resource_vector.get_greater_mask(pack_amounts(a), pack_amounts(b))
    ) == [index for index, (x, y) in enumerate(pairs) if x > y]


@given(amount_lists, amount_lists, amount_lists)
def test_overcommitted_resource_blocks_only_requirements_that_include_it(capacity, used, need):
    insufficient_indexes = [
        index for index in range(5) if need[index] > max(0, capacity[index] - used[index])
    ]

    assert (
        resource_vector.list_resource_indexes(
            ResourceRequirement({}, pack_amounts(need)).get_insufficient_mask(
                pack_amounts(capacity) - pack_amounts(used)
            )
        )
        == insufficient_indexes
    )


def test_thousandths_add_up_exactly():
    registry = ResourceRegistry()
    total = sum(registry.get_requirement({"cpu": 0.1, "memory": 2**53}).vector for _ in range(3))

    assert registry.to_resources(total) == {"cpu": 0.3, "memory": 3 * 2**53}
