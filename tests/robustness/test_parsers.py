"""For any input, a parser returns a result or raises `InvalidError` with a short message."""

import json
import re

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clew.events.queue_config import ClusterConfig
from clew.service.cli.commands.submit import read_specs
from clew.service.common.request_validation import BodyDecoder
from clew.service.config.acl import parse_acl
from clew.service.config.queue_file import parse_queue_file
from clew.service.config.yarn.importer import import_capacity_scheduler
from clew.service.kubernetes.kubeconfig import read_kubeconfig
from clew.service.simulation.traces.reader import read_nodes, read_trace
from clew.service.testing.scenarios.loader import parse_scenarios
from clew.service.wire.errors import InvalidError
from clew.service.wire.quantities import parse_duration, parse_resources
from clew.service.wire.requests import ApplicationSpec
from clew.service.wire.time_parsing import parse_point_in_time
from tests.config.files import PROJECT_ROOT, build_yarn_xml, mutate_text
from tests.robustness.fuzz_fixtures import EFFORT

EXAMPLES = PROJECT_ROOT / "examples"
NOW = 1_800_000_000 * 10**6
APPLICATION = {
    "id": "a",
    "tags": {"k": "v"},
    "lease": "1h",
    "requests": [
        {"resources": {"cpu": 0.5}, "count": 2, "ports": [80], "node_selector": {"zone": ["a"]}},
        {"resources": {"gpu": 1}, "node_affinity": [[{"key": "k", "operator": "Exists"}]]},
        {"resources": {"cpu": 1}, "command": ["true"], "env": {"A": "b"}},
    ],
}
RULES = """\
data:
  queues.yaml: |
    partitions:
    - nodesortpolicy: {type: fair, resourceweights: {vcore: 2}}
      placementrules:
      - {name: tag, value: k, create: on, parent: {name: fixed, value: a}, filter: {users: [^a]}}
      limits: [{users: [sue], maxapplications: 9}, {groups: [g], maxresources: {cpu: 4}}]
      queues:
      - &a {name: a, parent: true, properties: {user.share.min: 25%, preemption.damping: 0.5}}
      - {<<: *a, name: b, childtemplate: {resources: {max: {cpu: 30%}}, weight: 2}}
"""
YARN = """\
root.queues=default,prod,homes
root.default.capacity=20
root.default.maximum-application-lifetime=3600
root.prod.capacity=70
root.prod.maximum-capacity=[memory=10240,vcores=80%]
root.prod.acl_submit_applications=sue,bob ops
root.prod.queues=etl,web
root.prod.ordering-policy=priority-utilization
root.prod.etl.capacity=1w
root.prod.etl.priority=2
root.prod.web.capacity=[memory=1024,vcores=3w]
root.prod.web.user-limit-factor=${yarn.scheduler.capacity.root.default.capacity}
root.prod.accessible-node-labels=gpu
root.prod.accessible-node-labels.gpu.capacity=100
root.homes.capacity=10
root.homes.auto-queue-creation-v2.enabled=true
root.homes.auto-queue-creation-v2.leaf-template.capacity=2w
user.sue.max-parallel-apps=5
queue-mappings=u:sue:homes.%user,g:ops:etl
"""
KUBECONFIG = """\
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: me}}]
clusters:
- {name: lab, cluster: {server: "https://127.0.0.1:6443", certificate-authority-data: YQ==}}
users:
- name: me
  user:
    client-key: me.key
    exec: {command: ./login, apiVersion: v1, args: [a], env: [{name: A, value: b}]}
"""


def read_example(name, lines=None):
    text = "".join((EXAMPLES / name).read_text().splitlines(keepends=True)[:lines])
    return re.sub(r"(?m)(^| +)# .*", "", text)


def check_queue_file(path):
    """Assert that an error names its line, and that a valid config survives a JSON round trip."""
    try:
        config = parse_queue_file(path.read_bytes()).config
    except InvalidError as error:
        assert re.match(r"(queues.yaml, )?line ", error.detail)
        raise
    assert msgspec.json.decode(msgspec.json.encode(config), type=ClusterConfig) == config


def wrap_text_parser(parse):
    return lambda path: parse(path.read_text(errors="replace"))


def wrap_bytes_parser(parse):
    return lambda path: parse(path.read_bytes())


# A function that parses a file, and valid samples to mutate.
PARSERS = {
    "quantity": (
        wrap_text_parser(lambda text: parse_resources({"memory": text, "cpu": text}, "f")),
        ["1.5 Gi", "2e3"],
    ),
    "duration": (wrap_text_parser(lambda text: parse_duration(text, "f")), ["1h 30m", "0.5"]),
    "moment": (
        wrap_text_parser(lambda text: parse_point_in_time(text, "f", NOW)),
        ["0001-01-01 00:00:00.5-23:59", "9999-12-31 23:59Z", "2026-W01-1", "09:30 -01:00", "2 h"],
    ),
    "ACL": (wrap_text_parser(parse_acl), ["sue,bob ops,dev", " *"]),
    "body": (wrap_bytes_parser(BodyDecoder(ApplicationSpec, many=True)), [json.dumps(APPLICATION)]),
    "submission": (
        lambda path: read_specs(path, ApplicationSpec),
        [read_example("application.yaml"), json.dumps([APPLICATION])],
    ),
    "queue file": (check_queue_file, [read_example("queues.yaml"), RULES]),
    "YARN settings": (
        wrap_text_parser(lambda text: import_capacity_scheduler(build_yarn_xml(text))),
        [YARN],
    ),
    "YARN XML": (
        wrap_bytes_parser(import_capacity_scheduler),
        [build_yarn_xml("root.queues=a").decode()],
    ),
    "SWF trace": (read_trace, [read_example("traces/batch.swf", 12)]),
    "pod list": (
        lambda path: read_trace(path, EXAMPLES / "traces/gpu-nodes.csv"),
        [read_example("traces/gpu-pods.csv", 5)],
    ),
    "node list": (
        read_nodes,
        [read_example("traces/gpu-nodes.csv"), "- {id: a, capacity: {cpu: 1}}"],
    ),
    "scenario": (
        wrap_bytes_parser(parse_scenarios),
        [read_example(path) for path in sorted(EXAMPLES.glob("scenarios/*.yaml"))],
    ),
    "kubeconfig": (lambda path: read_kubeconfig([path]), [KUBECONFIG]),
}


@pytest.mark.parametrize(("parse", "samples"), PARSERS.values(), ids=PARSERS)
def test_corrupted_input_is_parsed_or_rejected(parse, samples, tmp_path):
    path = tmp_path / "input"

    @settings(max_examples=80 * EFFORT)
    @given(st.one_of(map(mutate_text, samples)).map(str.encode) | st.binary())
    def check_content(content):
        path.write_bytes(content)
        try:
            parse(path)
        except InvalidError as error:
            assert 10 < len(error.detail) < 1000

    for sample in samples:
        path.write_text(sample)
        parse(path)
    check_content()


@pytest.mark.parametrize(
    "name", ["x` - at `$[" + "9" * 5000 + "]", "x` - at `key` in `$.priority"], ids=len
)
def test_field_name_resembling_error_path_is_reported_as_unknown(name):
    with pytest.raises(InvalidError, match="unknown field"):
        BodyDecoder(ApplicationSpec)(json.dumps({"priority": 1, name: 1}).encode())
