"""The reducers' dispatch table covers every event type."""

from typing import get_args, get_type_hints

import pytest

from clew.events import event_types
from clew.projections.reducers.dispatch import REDUCERS
from clew.projections.state.cluster import Cluster

EVENT_TYPES = get_args(event_types.Event)


def test_event_union_has_every_tagged_event_class():
    tagged_classes = {
        value
        for value in vars(event_types).values()
        if isinstance(value, type)
        and issubclass(value, event_types.BaseEvent)
        and value.__struct_config__.tag
    }

    assert set(EVENT_TYPES) == tagged_classes


def test_every_event_type_has_a_reducer():
    assert set(REDUCERS) == set(EVENT_TYPES)


@pytest.mark.parametrize("event_type", EVENT_TYPES)
def test_reducer_is_declared_for_its_event_type(event_type):
    # The table's values are typed with `Any`, so the type checker cannot detect a wrong pairing.
    parameter_types = get_type_hints(REDUCERS[event_type], localns={"Cluster": Cluster})

    assert issubclass(event_type, parameter_types["event"])
