from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clew.events.queue_config import Acl
from clew.service.config.acl import parse_acl
from clew.service.config.queue_file import parse_queue_file
from clew.service.wire.errors import InvalidError
from tests.config.files import build_queue_file


def build_parent_queue(parent, *children):
    children_text = ", ".join(f"{{name: c{n}, {child}}}" for n, child in enumerate(children))
    return f"name: p, {parent}, queues: [{children_text}]"


def build_quota(guaranteed="", maximum=""):
    return f"resources: {{guaranteed: {guaranteed or '~'}, max: {maximum or '~'}}}"


def build_limits(*entries):
    return "limits: [" + ", ".join(f"{{{entry}}}" for entry in entries) + "]"


BOB = "users: [bob], maxapplications: "

INVALID_QUEUES = [
    ("name: a.b", "is not a queue name"),
    ("name: FIRST", "first is already a queue, on line 2"),
    ("name: '@recovery@'", "reserved for recovered work"),
    ("name: a, maxaplications: 1", "did you mean maxapplications?"),
    ("name: a, state: paused", "'paused' is not one of"),
    ("name: a, weight: 0", "weight: expected a number >="),
    ("name: a, submitacl: 'a b c'", "stray space"),
    ("name: a, submitacl: 'sue, bob'", "stray space"),
    ("name: a, properties: {preemption.delay: soon}", "preemption.delay: 'soon' is not a duration"),
    ("name: a, properties: {priority.offset: 2147483648}", "is not a whole number from"),
    ("name: a, properties: {master.share.max: 10}", "more than 100%"),
    ("name: a, properties: {preemption.damping: 0}", "more than zero"),
    ("name: a, properties: {runtime.default: 2h, runtime.max: 1h}", "longer than runtime.max"),
    (
        f"name: a, {build_quota('{cpu: -1}')}",
        "queue root.a: resources.guaranteed.cpu: '-1' is negative",
    ),
    (f"name: a, {build_quota('{cpu: 1, vcore: 5%}')}", "given twice"),
    (f"name: a, {build_quota('30')}", "names no resource"),
    (f"name: a, {build_quota('101%')}", "not a percentage"),
    (f"name: a, {build_quota('{cpu: 2}', '{cpu: 1}')}", "cpu 2 is over the max, 1"),
    (f"name: a, {build_quota('50%', '{gpu: 40%}')}", "gpu 50% of the cluster is over the max, 40%"),
    (
        f"name: a, parent: true, childtemplate: {{{build_quota('{cpu: 2}', '{cpu: 1}')}}}",
        "over the max",
    ),
    (
        build_parent_queue(build_quota(maximum="{cpu: 4}"), build_quota(maximum="{cpu: 5}")),
        "over an ancestor's max, 4",
    ),
    (
        build_parent_queue(build_quota("{cpu: 4}"), build_quota("{cpu: 3}"), build_quota("50%")),
        "add up to cpu 5",
    ),
    (
        build_parent_queue(
            build_quota(maximum="{cpu: 4}"), build_quota("{cpu: 3}"), build_quota("{cpu: 3}")
        ),
        "over its max, 4",
    ),
    (
        build_parent_queue(build_quota("50%"), build_quota("60%"), build_quota("{gpu: 60%}")),
        "add up to gpu 60% of the cluster",
    ),
    (
        build_parent_queue(
            build_quota("{cpu: 4}"), f"queues: [{{name: x, {build_quota('{cpu: 5}')}}}]"
        ),
        "add up to cpu 5",
    ),
    (build_parent_queue("maxapplications: 2", "maxapplications: 3"), "3 is over the parent's 2"),
    (build_parent_queue("maxapplications: 2", "weight: 1"), "maxapplications must be set"),
    (f"name: a, {build_limits('maxapplications: 1')}", "needs users or groups"),
    (f"name: a, {build_limits('users: [bob]')}", "needs maxresources or maxapplications"),
    (f"name: a, {build_limits(BOB + '1', BOB + '2')}", "bob has a limit on this queue already"),
    ("name: a, limits: [{users: ['*', bob], maxapplications: 1}]", "after the wildcard"),
    ("name: a, limits: [{groups: ['*'], maxapplications: 1}]", "named group before it"),
    (f"name: a, maxapplications: 1, {build_limits(BOB + '2')}", "2 is over the queue's 1"),
    (
        build_parent_queue(build_limits(BOB + "1"), build_limits(BOB + "2")),
        "over an ancestor's limit for bob",
    ),
    (
        build_parent_queue(
            build_limits("users: ['*'], maxapplications: 1"), build_limits(BOB + "2")
        ),
        "ancestor's limit",
    ),
    (
        build_parent_queue(
            build_limits(BOB + "1"), build_limits("users: [bob], maxresources: {cpu: 1}")
        ),
        "must be set",
    ),
]


@pytest.mark.parametrize(("queue", "cause"), INVALID_QUEUES)
def test_invalid_queue_is_rejected_with_its_line_number(queue, cause):
    with pytest.raises(InvalidError, match=r"^line 3: ") as caught:
        parse_queue_file(build_queue_file("name: first", queue))
    assert cause in caught.value.detail


@pytest.mark.parametrize(
    "queue",
    [
        build_parent_queue(
            build_quota("10%"), build_quota("33.33%"), build_quota("33.33%"), build_quota("33.34%")
        ),
        build_parent_queue(
            build_quota("{cpu: 0.3}"), build_quota("{cpu: 0.1}"), build_quota("{cpu: 0.2, gpu: 9}")
        ),
        build_parent_queue(
            build_quota(maximum="{cpu: 4}"),
            build_quota(maximum="{cpu: 4}"),
            build_quota(maximum="{cpu: 4, gpu: 9}"),
        ),
        build_parent_queue(build_quota("10%", "100%"), build_quota("100%", "10%")),
        build_parent_queue(build_quota("10%"), build_quota("{cpu: 1000}")),
        build_parent_queue(
            build_limits(BOB + "9", "users: ['*'], maxapplications: 1"), build_limits(BOB + "5")
        ),
    ],
)
def test_tree_with_consistent_quotas_is_accepted(queue):
    assert parse_queue_file(build_queue_file(queue)).warnings == []


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("name: recovery", "is not one of provided, user, fixed, tag"),
        ("name: tag", "needs a value"),
        ("name: fixed, value: missing", "root.missing does not exist"),
        ("name: fixed, value: 'a b', create: true", "not a queue name"),
        ("name: fixed, value: root.rooted", "is a parent queue"),
        ("name: fixed, value: leaf.x, create: true", "root.leaf is a leaf"),
        ("name: user, parent: {name: fixed, value: leaf}", "root.leaf is a leaf"),
        ("name: fixed, value: root.leaf, parent: {name: user}", "takes no parent rule"),
        ("name: fixed, value: '@recovery@', create: true", "reserved for recovered work"),
        ("name: user, filter: {type: maybe}", "not one of allow, deny"),
        ("name: user, filter: {users: ['a(']}", "not a regular expression"),
        ("name: user, filter: {users: ['a(?=b)']}", "not a regular expression"),
        ("name: user, filter: {groups: ['a.*', b]}", "only entry"),
    ],
)
def test_invalid_rule_is_rejected(rule, cause):
    text = build_queue_file(
        "name: leaf", "name: rooted, parent: true", partition=f"placementrules: [{{{rule}}}]"
    )
    with pytest.raises(InvalidError, match=rf"^line 1: .*placementrules\[0\].*{cause}"):
        parse_queue_file(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_queue_file(f"name: ROOT, {build_quota('{cpu: 1}')}"), "root takes no resources"),
        (
            build_queue_file(f"name: a, {build_quota('60%')}", f"name: b, {build_quota('41%')}"),
            "101% of the cluster",
        ),
        (build_queue_file(), "needs queues"),
        (build_queue_file("name: a", partition="nodesortpolicy: {type: best}"), "not one of fair"),
        (
            build_queue_file(
                f"name: root, {build_limits(BOB + '1')}", partition=build_limits(BOB + "2")
            ),
            "differ",
        ),
        ("partitions: [{queues: [{name: a}]}, {name: Default, queues: [{name: a}]}]", "already a"),
    ],
)
def test_invalid_partition_is_rejected(text, cause):
    with pytest.raises(InvalidError, match=cause):
        parse_queue_file(text)


@pytest.mark.parametrize(
    ("queue", "warning"),
    [
        ("name: a, properties: {preemption.dealy: 1s}", "did you mean preemption.delay?"),
        ("name: a, properties: {application.unschedasks.backoff: 5}", "has no effect"),
        ("name: a, properties: {quota.preemption.delay: 1s}", "quotapreemptionenabled"),
        ("name: a, childtemplate: {maxapplications: 1}", "no effect on a leaf"),
        ("name: a, submitacl: 'bob,*'", "only when it is the whole list"),
        (
            build_parent_queue("submitacl: '*'", "submitacl: bob"),
            "submitacl of root.p already admits everyone",
        ),
        (
            build_parent_queue("adminacl: 'bob dev'", "submitacl: ' dev'"),
            "adds nobody to the adminacl of root.p",
        ),
        (build_parent_queue("submitacl: bob", "submitacl: ' '"), "cannot narrow"),
        (build_parent_queue("submitacl: '*'", "adminacl: bob"), None),
        (build_parent_queue("submitacl: bob", "submitacl: 'bob,sue'"), None),
    ],
)
def test_warnings(queue, warning):
    warnings = parse_queue_file(build_queue_file(queue)).warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("text", "acl"),
    [
        ("sue,bob dev", Acl(users=("sue", "bob"), groups=("dev",))),
        (" system:authenticated", Acl(groups=("system:authenticated",))),
        ("sue ", Acl(users=("sue",))),
        (" ", Acl()),
        ("sue *", Acl(everyone=True)),
        ("sue,*", Acl(users=("sue",))),
    ],
)
def test_acls(text, acl):
    assert parse_acl(text) == acl


@given(st.text("ab*, \t\n", max_size=8) | st.text())
def test_acl_contains_only_names_from_its_text(text):
    with suppress(InvalidError):
        acl = parse_acl(text)
        assert acl.everyone == ("*" in text.split(" ") or text.strip() == "*")
        assert all(name and name in text for name in acl.users + acl.groups)
