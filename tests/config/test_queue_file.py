import base64
import gzip
import json
import re
import textwrap

import pytest

from clew.events.queue_config import (
    Acl,
    Limit,
    PlacementRule,
    Policy,
    QueueConfig,
    Quota,
    RuleFilter,
)
from clew.service.common.yaml.loader import load_yaml
from clew.service.config.properties import PROPERTIES
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE, parse_queue_file, read_queue_file
from clew.service.wire.admission_limits import Limits
from clew.service.wire.errors import InvalidError
from tests.config.files import PROJECT_ROOT, build_queue_file, parse_queues


def build_config_map(text):
    return "kind: ConfigMap\ndata:\n  queues.yaml: |\n" + textwrap.indent(text, "    ")


def build_gzip_config_map(data):
    return f"binaryData:\n  queues.yaml.gz: {base64.b64encode(gzip.compress(data)).decode()}"


def test_built_in_file_grants_access_to_the_default_queue_only():
    root, default = parse_queues(BUILT_IN_QUEUE_FILE).values()
    assert (root.submit_acl, root.admin_acl) == (Acl(), Acl())
    assert default == QueueConfig(
        "default", submit_acl=Acl(everyone=True), policy=Policy("fair-share")
    )


def test_the_examples_load_without_warnings():
    manual = (PROJECT_ROOT / "docs/queue-file.md").read_text()
    examples = re.findall(r"```yaml\n(?:#[^\n]*\n)?(partitions:.*?)```", manual, re.DOTALL)
    assert examples
    for text in [
        BUILT_IN_QUEUE_FILE,
        (PROJECT_ROOT / "examples/queues.yaml").read_text(),
        *examples,
    ]:
        assert parse_queue_file(text).warnings == []
    assert [name for name in PROPERTIES if f"`{name}`" not in manual] == []


def test_every_key_of_a_queue():
    text = build_queue_file(
        "name: Team, parent: true, state: STOPPED, weight: 2.5, maxapplications: 3,"
        " submitacl: 'sue,010 dev', adminacl: ' ops',"
        " resources: {guaranteed: 30%, max: {vcore: 1500m, gpu: 0, memory: 50%, '*': 90%}},"
        " limits: [{limit: , users: [no], maxresources: {gpu: 0}, maxapplications: 2}]"
    )
    assert parse_queues(text)["root.team"] == QueueConfig(
        "team",
        leaf=False,
        guaranteed=Quota(percent={"*": 30}),
        max=Quota({"cpu": 1.5, "gpu": 0}, {"memory": 50, "*": 90}),
        weight=2.5,
        stopped=True,
        max_applications=3,
        submit_acl=Acl(users=("sue", "010"), groups=("dev",)),
        admin_acl=Acl(groups=("ops",)),
        limits=(Limit(users=("no",), max_resources={"gpu": 0}, max_applications=2),),
    )


def test_every_key_of_a_partition():
    text = build_queue_file(
        "name: a, parent: true",
        partition="name: GPU, preemption: {enabled: no, quotapreemptionenabled: true},"
        " nodesortpolicy: {type: binpacking, resourceweights: {vcore: 2}},"
        " limits: [{users: ['*'], maxapplications: 1}],"
        " placementrules: [{name: Tag, value: Team, create: true, parent: {name: fixed, value: A},"
        " filter: {type: Deny, users: ['^dev'], groups: [x, y]}}]",
    )
    (partition,) = parse_queue_file(text).config.partitions
    assert (partition.name, partition.preemption, partition.quota_preemption) == (
        "gpu",
        False,
        True,
    )
    assert (partition.node_order, partition.resource_weights) == ("binpacking", {"cpu": 2})
    assert partition.root.limits == (Limit(users=("*",), max_applications=1),)
    deny_filter = RuleFilter(allow=False, groups=("x", "y"), user_pattern="^dev")
    assert partition.rules == (
        PlacementRule("tag", "team", True, PlacementRule("fixed", "a"), deny_filter),
    )


def test_names_that_yaml_would_misread():
    text = build_queue_file("name: no", "name: on", "name: 010", "name: 1:30", "name: 2026-01-02")
    assert list(parse_queues(text))[1:] == [
        "root.no",
        "root.on",
        "root.010",
        "root.1:30",
        "root.2026-01-02",
    ]


@pytest.mark.parametrize(
    ("written", "policy"),
    [
        ("application.sort.policy: stateaware", Policy(sort="fifo")),
        ("application.sort.policy: Short-First", Policy(sort="short-first")),
        ("application.sort.priority: disabled", Policy(sort_by_priority=False)),
        ("priority.offset: -10, priority.max: '5'", Policy(priority_offset=-10, priority_max=5)),
        ("preemption.observe: true", Policy(preemption_observe=True)),
        (
            "preemption.delay: 0s, preemption.grace: 90",
            Policy(preemption_delay=0, preemption_grace=90),
        ),
        ("user.share.min: 25", Policy(user_share_min=0.25)),
        (
            "user.share.min: 25%, user.share.factor: 2",
            Policy(user_share_min=0.25, user_share_factor=2),
        ),
        ("master.share.max: 0.1", Policy(master_share_max=0.1)),
        ("reservation.share: 50%", Policy(reservation_share=0.5)),
        ("quota.preemption.delay: 0s", Policy()),
    ],
)
def test_properties(written, policy):
    assert (
        parse_queues(build_queue_file(f"name: a, properties: {{{written}}}"))["root.a"].policy
        == policy
    )


@pytest.mark.parametrize(
    ("parent", "child", "policy"),
    [
        ("preemption.delay: 1m", "", Policy(preemption_delay=60)),
        ("priority.policy: fence, priority.offset: 5, preemption.policy: fence", "", Policy()),
        ("preemption.policy: disabled", "", Policy(preemption="disabled")),
        ("preemption.policy: disabled", "preemption.policy: default", Policy()),
        ("runtime.max: 1h", "runtime.max: none", Policy()),
        ("runtime.default: 1h", "runtime.max: 1m", Policy(runtime_default=60, runtime_max=60)),
    ],
)
def test_inheritance(parent, child, policy):
    child_queue = f"{{name: b, queues: [{{name: c, properties: {{{child}}}}}]}}"
    text = build_queue_file(f"name: a, properties: {{{parent}}}, queues: [{child_queue}]")
    assert parse_queues(text)["root.a.b.c"].policy == policy


def test_child_template_is_inherited_and_overlays_each_parents_policy():
    queues = parse_queues(
        build_queue_file(
            "name: a, properties: {priority.offset: 1, preemption.delay: 1s},"
            " childtemplate: {maxapplications: 2, properties: {preemption.grace: 2s}},"
            " queues: [{name: leaf}, {name: heir, parent: true,"
            " properties: {preemption.delay: 3s}},"
            " {name: own, parent: true, childtemplate: {resources: {max: 10%}}}]"
        )
    )
    assert {path: queue.template for path, queue in queues.items()} == {
        "root": None,
        "root.a": QueueConfig(
            "", max_applications=2, policy=Policy(preemption_delay=1, preemption_grace=2)
        ),
        "root.a.leaf": None,
        "root.a.heir": QueueConfig(
            "", max_applications=2, policy=Policy(preemption_delay=3, preemption_grace=2)
        ),
        "root.a.own": QueueConfig(
            "", max=Quota(percent={"*": 10}), policy=Policy(preemption_delay=1)
        ),
    }


@pytest.mark.parametrize(
    "text",
    [
        build_config_map(BUILT_IN_QUEUE_FILE),
        build_gzip_config_map(BUILT_IN_QUEUE_FILE.encode()),
        "queues.yaml: |\n" + textwrap.indent(BUILT_IN_QUEUE_FILE, "  "),
        json.dumps({"data": {"queues.yaml": BUILT_IN_QUEUE_FILE}}),
        json.dumps(load_yaml(BUILT_IN_QUEUE_FILE).value),
        "\ufeff" + BUILT_IN_QUEUE_FILE.replace("\n", "\r\n"),
    ],
    ids=["ConfigMap", "gzip", "fragment", "JSON ConfigMap", "JSON", "Windows"],
)
def test_every_encoding_gives_the_same_config(text):
    assert parse_queue_file(text) == parse_queue_file(BUILT_IN_QUEUE_FILE)


def test_error_line_numbers_refer_to_the_outer_file():
    invalid_text = build_queue_file("name: a", "name: a.b")
    with pytest.raises(InvalidError, match=r"^line 6: "):
        parse_queue_file(build_config_map(invalid_text))
    for marker in ("", "|"):
        outer = load_yaml(f"config: {marker}\n" + textwrap.indent(invalid_text, "  "), "s.yaml")
        with pytest.raises(InvalidError, match=r"^s.yaml, line 4: "):
            read_queue_file(outer.get_child("config"))


@pytest.mark.parametrize(
    ("text", "limits", "message"),
    [
        (
            build_gzip_config_map(b" " * 10**6),
            Limits(config_bytes=10**4),
            "over the limit of 10,000 bytes",
        ),
        ("binaryData: {queues.yaml.gz: abcd}", Limits(), "not gzip in base64"),
        ("kind: ConfigMap\ndata: {}", Limits(), "holds neither"),
        (
            build_config_map(BUILT_IN_QUEUE_FILE) + build_gzip_config_map(b""),
            Limits(),
            "two queue files",
        ),
        ("# nothing", Limits(), "needs a list of partitions"),
        (build_queue_file("name: a", "name: b"), Limits(queues=1), "line 3.* the limit is 1"),
        (
            build_queue_file("name: a, queues: [{name: b}]"),
            Limits(queue_depth=1),
            "the limit is 1 level",
        ),
        (
            build_queue_file("name: a, resources: {max: {x: 1, y: 1}}"),
            Limits(resource_names=1),
            "limit is 1",
        ),
    ],
    ids=lambda value: "",
)
def test_invalid_config_maps_and_exceeded_limits_are_rejected(text, limits, message):
    with pytest.raises(InvalidError, match=message):
        parse_queue_file(text, limits)


def test_the_widest_and_the_deepest_trees_load():
    assert len(parse_queues(build_queue_file(*(f"name: q{n}" for n in range(10_000))))) == 10_001
    assert (
        len(parse_queues(build_queue_file("name: q, queues: [{" * 31 + "name: q" + "}]" * 31)))
        == 33
    )


def test_yunikorn_sample_files(samples):
    paths = sorted((samples / "configs/yunikorn").glob("*.yaml"))
    rejected = {}
    for path in paths:
        try:
            parse_queue_file(path.read_text())
        except InvalidError as error:
            rejected[path.name] = error.detail.partition(":")[0]
    assert len(paths) == 11
    assert rejected == {"core-limit.yaml": "line 45"}
