"""Whatever bounds it has computed, a `FirstFitList` finds what a linear scan finds."""

from random import Random

import pytest

from clew.projections.resource_vector import ResourceRegistry, get_elementwise_max
from clew.service.scheduling import first_fit_list


@pytest.mark.parametrize("seed", range(5))
def test_find_first_equals_a_linear_scan(seed, monkeypatch):
    monkeypatch.setattr(first_fit_list, "_MAX_CHUNK_SIZE", 6)
    monkeypatch.setattr(first_fit_list, "_MAX_GROUP_SIZE", 4)
    random, registry = Random(seed), ResourceRegistry()
    items, vectors = first_fit_list.FirstFitList(get_elementwise_max), {}

    def build_requirement():
        cpu = random.randint(1, 20)
        return registry.get_requirement(
            {"cpu": cpu, "memory": max(1, random.randint(15, 26) - cpu)}
        )

    for _ in range(1500):
        key = random.randrange(1, 300)
        if key in vectors:
            assert items.remove(key) == vectors.pop(key)
        else:
            vectors[key] = build_requirement().vector
            items.add(key, key, vectors[key])
        for start_key in (None, random.randrange(300)):
            requirement = build_requirement()
            fitting = (
                key
                for key, vector in vectors.items()
                if key >= (start_key or 0) and requirement.fits_in(vector)
            )
            assert items.find_first(requirement.bias, requirement.mask, start_key) == min(
                fitting, default=None
            )
    assert list(items) == sorted(vectors)
