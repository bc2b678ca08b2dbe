"""Typos and other schedulers' syntax in a queue file cause an error or a warning."""

import pytest

from clew.service.config.queue_file import parse_queue_file
from clew.service.wire.errors import InvalidError
from tests.config.files import build_queue_file


@pytest.mark.parametrize(
    ("text", "built_in"),
    [
        (build_queue_file("name: a, resources: {max: {gpus: 2}}"), "gpu"),
        (build_queue_file("name: a, resources: {guaranteed: {CPU: 30%}}"), "cpu"),
        (build_queue_file("name: a, limits: [{users: [ann], maxresources: {mem: 4Gi}}]"), "memory"),
        (build_queue_file("name: a, childtemplate: {resources: {max: {ram: 4Gi}}}"), "memory"),
        (
            build_queue_file("name: a", partition="nodesortpolicy: {resourceweights: {vcores: 1}}"),
            "cpu",
        ),
    ],
)
def test_misspelled_built_in_resource_is_rejected(text, built_in):
    with pytest.raises(InvalidError, match=rf"^line \d: .*write '{built_in}'"):
        parse_queue_file(text)


def test_file_of_an_earlier_release_can_keep_a_misspelled_resource():
    text = build_queue_file("name: a, resources: {max: {gpus: 2}}")

    config, [warning] = parse_queue_file(text, allow_misspelled_resources=True)

    assert config.get_resource_names() == ["gpus"]
    assert "write 'gpu'" in warning


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("resources: {max: {memory: 4000}}", "4000Mi"),
        ("resources: {max: {memory: 64000m}}", "64000Mi"),
        ("resources: {max: {cpu: 500M}}", "size suffix"),
        ("properties: {runtime.max: 60}", "60m"),
        ("properties: {usage.halflife: 7}", "7d"),
        ("properties: {user.share.min: 0.25}", "25%"),
        ("properties: {preemption.deadzone: 10}", "10%"),
        ("submitacl: '@dev'", "part of the name"),
        ("submitacl: ann;bob", "not as a list"),
        ("submitacl: ALL", "for everyone write '*'"),
        ("limits: [{users: ['ann,bob'], maxapplications: 1}]", "not as a list"),
        ("limits: [{groups: [dev-*], maxapplications: 1}]", "not as a pattern"),
    ],
)
def test_valid_but_suspect_value_gives_a_warning(settings, expected):
    [warning] = parse_queue_file(build_queue_file(f"name: a, {settings}")).warnings
    assert warning.startswith("line 2: ")
    assert expected in warning


def test_glob_in_a_rule_filter_gives_a_warning():
    rules = "placementrules: [{name: provided, filter: {users: [dev*]}}]"
    [warning] = parse_queue_file(build_queue_file("name: a", partition=rules)).warnings
    assert "contains 'de': for a prefix write '^dev'" in warning


@pytest.mark.parametrize(
    ("guarantee", "expected"),
    [
        ("6Gi", "memory 6Gi is over the max, 4Gi"),
        ("4294967297", "memory 4,294,967,297 is over the max, 4,294,967,296"),
    ],
)
def test_error_shows_memory_in_units_unless_that_hides_the_difference(guarantee, expected):
    resources = f"{{guaranteed: {{memory: {guarantee}}}, max: {{memory: 4Gi}}}}"
    with pytest.raises(InvalidError, match=expected):
        parse_queue_file(build_queue_file(f"name: a, resources: {resources}"))


def test_apply_names_each_custom_resource_that_no_node_offers(service):
    client = service.create_client()
    client.register_node({"id": "n1", "capacity": {"cpu": 1, "fpga": 1, "license": 1}})
    text = build_queue_file("name: a, resources: {max: {gpu: 1, fpga: 1, licence: 1}}")

    assert client.apply_config(text).warnings == [
        "no node in partition default offers the resource licence (did you mean license?)"
    ]
