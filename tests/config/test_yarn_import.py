import json

import pytest

from clew.events.queue_config import Acl, Limit, PlacementRule, Quota, RuleFilter
from clew.service.config.queue_file import parse_queue_file
from clew.service.config.yarn.importer import import_capacity_scheduler
from clew.service.config.yarn.settings import PREFIX
from clew.service.wire.errors import InvalidError
from tests.config.files import build_yarn_xml, parse_queues, parse_yarn_properties

TREE = """\
root.queues=default,Prod,homes
root.default.capacity=20
root.Prod.capacity=70
root.Prod.maximum-capacity=80
root.Prod.queues=etl,web
root.Prod.etl.capacity=1w
root.Prod.web.capacity=3w
root.homes.capacity=10
root.homes.auto-create-child-queue.enabled=true
root.homes.leaf-queue-template.capacity=5
root.homes.leaf-queue-template.ordering-policy=fair
"""
PROVIDED = PlacementRule("provided")


def import_settings(*lines):
    return import_capacity_scheduler(build_yarn_xml(TREE + "\n".join(lines)))


def import_queues(*lines, partition=0):
    return parse_queues(import_settings(*lines).text, partition)


def import_default_partition(*lines):
    return parse_queue_file(import_settings(*lines).text).config.partitions[0]


def build_percent_quota(value):
    return Quota(percent={"*": value})


def test_percentages_weights_and_templates():
    queues_by_path = import_queues()
    assert {
        path: (queue.guaranteed, queue.max, queue.weight) for path, queue in queues_by_path.items()
    } == {
        "root": (None, None, 1),
        "root.default": (build_percent_quota(20), None, 20),
        "root.prod": (build_percent_quota(70), build_percent_quota(80), 70),
        "root.prod.etl": (build_percent_quota(25), None, 1),
        "root.prod.web": (build_percent_quota(75), None, 3),
        "root.homes": (build_percent_quota(10), None, 10),
    }
    template = queues_by_path["root.homes"].template
    assert (template.guaranteed, template.policy.sort) == (build_percent_quota(5), "fair")


def test_json_and_xml_give_the_same_result():
    properties = [{"name": name, "value": value} for name, value in parse_yarn_properties(TREE)]
    assert (
        import_capacity_scheduler(json.dumps({"property": properties}).encode())
        == import_settings()
    )


def test_percentages_within_yarns_tolerance_are_scaled_to_fit():
    children = import_queues("root.default.capacity=20.04")["root"].children
    assert sum(child.guaranteed.percent["*"] for child in children) == pytest.approx(100)


def test_absolute_capacities_are_subtracted_before_relative_ones():
    queues_by_path = import_queues(
        "root.queues=Prod",
        "root.Prod.capacity=[memory=10240,vcores=10,yarn.io/gpu=2]",
        "root.Prod.etl.capacity=[memory=2Gi,vcores=50%]",
    )
    assert queues_by_path["root.prod"].guaranteed == Quota(
        {"cpu": 10, "gpu": 2, "memory": 10 * 2**30}
    )
    assert queues_by_path["root.prod.etl"].guaranteed == Quota(
        {"memory": 2 * 2**30}, {"cpu": 50, "*": 0}
    )
    assert queues_by_path["root.prod.web"].guaranteed == Quota(
        percent={"cpu": 50, "memory": 80, "*": 100}
    )


def test_each_root_acl_defaults_to_everyone():
    root = import_queues("root.acl_submit_applications= ")["root"]
    assert (root.submit_acl, root.admin_acl) == (Acl(), Acl(everyone=True))
    web = import_queues("root.Prod.web.acl_submit_applications=a,b x, y")["root.prod.web"]
    assert web.submit_acl == Acl(users=("a", "b"), groups=("x", "y"))


def test_user_and_master_shares_have_yarns_defaults_and_are_not_inherited():
    queues_by_path = import_queues(
        "maximum-am-resource-percent=0.3",
        "root.Prod.user-limit-factor=9",
        "root.Prod.web.user-limit-factor=-1",
        "root.Prod.web.minimum-user-limit-percent=25",
    )
    etl, web = queues_by_path["root.prod.etl"].policy, queues_by_path["root.prod.web"].policy
    assert (etl.user_share_min, etl.user_share_factor, etl.master_share_max) == (1, 1, 0.3)
    assert (web.user_share_min, web.user_share_factor) == (0.25, None)


def test_state_lifetime_priority_and_parallel_applications():
    queues_by_path = import_queues(
        "root.Prod.state=STOPPED",
        "root.Prod.ordering-policy=priority-utilization",
        "root.Prod.web.priority=4",
        "root.Prod.maximum-application-lifetime=60",
        "root.Prod.web.maximum-application-lifetime=0",
        "root.Prod.max-parallel-apps=5",
        "root.Prod.web.max-parallel-apps=9",
        "user.max-parallel-apps=2",
        "user.sue.max-parallel-apps=3",
    )
    etl, web = queues_by_path["root.prod.etl"], queues_by_path["root.prod.web"]
    assert queues_by_path["root.prod"].stopped
    assert (etl.policy.runtime_max, web.policy.runtime_max) == (60, None)
    assert (etl.policy.priority_offset, web.policy.priority_offset) == (0, 4)
    assert (etl.max_applications, web.max_applications) == (5, 5)
    assert queues_by_path["root"].limits == (
        Limit(("sue",), max_applications=3),
        Limit(("*",), max_applications=2),
    )


def test_preemption_is_disabled_unless_the_file_configures_it():
    switches = "root.Prod.disable_preemption=true", "root.Prod.web.disable_preemption=false"
    assert not import_default_partition().preemption
    assert import_default_partition(*switches).preemption
    queues_by_path = import_queues(
        *switches, "yarn.resourcemanager.monitor.capacity.preemption.max_wait_before_kill=500"
    )
    etl, web = queues_by_path["root.prod.etl"].policy, queues_by_path["root.prod.web"].policy
    assert (etl.preemption, web.preemption, web.preemption_grace) == ("disabled", "default", 0.5)


def test_mappings_follow_the_submitters_choice_unless_they_override_it():
    mappings = "queue-mappings=u:sue:web,g:staff:homes.%user,u:%user:%primary_group"
    homes = PlacementRule("fixed", "root.homes")
    mapped = (
        PlacementRule("fixed", "root.prod.web", filter=RuleFilter(users=("sue",))),
        PlacementRule("user", create=True, parent=homes, filter=RuleFilter(groups=("staff",))),
    )
    provided_rules = (
        PROVIDED,
        PlacementRule("provided", parent=PlacementRule("fixed", "root.prod")),
        PlacementRule("provided", parent=homes),
    )
    assert import_default_partition(mappings).rules == provided_rules + mapped
    assert (
        import_default_partition(mappings, "queue-mappings-override.enable=true").rules
        == mapped + provided_rules
    )
    assert "%primary_group' is left out" in import_settings(mappings).unmapped[0]


def test_json_mapping_rules():
    rules = [
        {"type": "user", "matches": "*", "policy": "user", "parentQueue": "root.homes"},
        {"type": "group", "matches": "a+b", "policy": "custom", "customPlacement": "root.Prod.etl"},
    ]
    lines = "mapping-rule-format=json", f"mapping-rule-json={json.dumps({'rules': rules})}"
    assert import_default_partition(*lines).rules[:3] == (
        PlacementRule("user", create=True, parent=PlacementRule("fixed", "root.homes")),
        PlacementRule("fixed", "root.prod.etl", filter=RuleFilter(group_pattern=r"^a\+b$")),
        PROVIDED,
    )


def test_a_label_is_a_partition_of_the_queues_that_may_use_it():
    queues_by_path = import_queues(
        "root.default.accessible-node-labels= ",
        "root.homes.accessible-node-labels= ",
        "root.Prod.accessible-node-labels.gpu.capacity=100",
        "root.Prod.web.accessible-node-labels.gpu.capacity=100",
        partition=1,
    )
    assert {path: queue.guaranteed for path, queue in queues_by_path.items()} == {
        "root": None,
        "root.prod": build_percent_quota(100),
        "root.prod.etl": build_percent_quota(0),
        "root.prod.web": build_percent_quota(100),
    }


def test_variables_are_expanded_and_the_last_duplicate_key_wins():
    queues_by_path = import_queues(
        "yarn.most=40",
        "root.default.maximum-capacity=9",
        "root.default.maximum-capacity=${yarn.most}",
    )
    assert queues_by_path["root.default"].max == build_percent_quota(40)


def test_each_unmapped_key_is_listed_with_a_reason():
    result = import_settings("resource-calculator=Dominant", "root.gone.capacity=5", "made-up=1")
    assert result.unmapped == [
        f"{PREFIX}root.gone.capacity: no parent lists this queue, so YARN ignores it too",
        f"{PREFIX}made-up: Clew has no such setting",
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<configuration>\n<a>", "not well-formed XML.*line 2"),
        (b"<allocations/>", "top element is <allocations>"),
        (b"<!DOCTYPE c [<!ENTITY a 'b'>]><configuration/>", "entities are not expanded"),
        (b"<configuration/>", "root.queues: is not set"),
        (
            build_yarn_xml(TREE + "root.default.capacity=lots"),
            "root.default.capacity: 'lots' is not a number",
        ),
        (build_yarn_xml(TREE + "root.default.capacity=30"), "add up to 110%"),
        (
            build_yarn_xml(TREE + "root.default.maximum-capacity=10"),
            "queue root.default.*over the max",
        ),
        (build_yarn_xml(TREE + "yarn.a=${yarn.a}\nroot.queues=${yarn.a}"), "refer to themselves"),
    ],
    ids=lambda value: "",
)
def test_invalid_input_is_rejected(data, cause):
    with pytest.raises(InvalidError, match=cause):
        import_capacity_scheduler(data)


def test_yarn_sample_files(samples):
    directory = samples / "configs/yarn"
    texts = {
        path.stem: import_capacity_scheduler(path.read_bytes()).text
        for path in [*directory.glob("*.xml"), *directory.glob("*.json")]
    }
    assert len(texts) == 10
    assert parse_queues(texts["capacity-duplicate-keys"])[
        "root.default"
    ].guaranteed == build_percent_quota(10)
    assert parse_queues(texts["capacity-closed-root"])["root"].submit_acl == Acl()
    assert parse_queues(texts["capacity-user-limits"])["root"].admin_acl == Acl(users=("Dr.Who",))
    assert parse_queues(texts["scheduler-conf-weights"])["root.test_b.foo.capacity"].leaf
    partitions = parse_queue_file(texts["scheduler-conf-labels"]).config.partitions
    assert [partition.name for partition in partitions] == ["default", "fpga", "gpu"]
