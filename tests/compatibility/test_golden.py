"""Everything that release 1.0.0 stored, sent or published keeps its name and its encoding.

A later release may add events, messages, routes and optional fields.
"""

import json
from pathlib import Path

import msgspec
import pytest

from tests.compatibility import adapter, observations
from tests.compatibility.schemas import describe_fields, get_tagged_structs
from tests.support.service import run_clew

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def load_golden(name):
    return json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())


EVENTS = load_golden("events")
MESSAGES = load_golden("messages")


def select_expected_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        common_keys = [key for key in expected if key in actual]
        return {key: select_expected_keys(actual[key], expected[key]) for key in common_keys}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected))
    return actual


def assert_contains(actual, expected):
    assert select_expected_keys(json.loads(json.dumps(actual)), expected) == expected


def assert_no_name_missing(actual, golden_name):
    assert sorted(set(load_golden(golden_name)) - set(actual)) == []


@pytest.fixture(scope="module")
def populated_service(shared_service):
    observations.send_writes(shared_service)
    return shared_service


@pytest.mark.parametrize("tag", EVENTS)
def test_event_keeps_its_fields_stored_bytes_and_public_form(tag):
    struct = get_tagged_structs(adapter.EVENT_TYPE)[tag]
    assert_contains(describe_fields(struct), EVENTS[tag]["fields"])
    for sample in EVENTS[tag]["samples"]:
        (record,) = msgspec.json.decode(sample["stored"], type=list[adapter.RECORD_TYPE])
        assert adapter.encode_commit_body(record).decode() == sample["stored"]
        assert_contains(adapter.to_public_events(record), sample["public"])


@pytest.mark.parametrize("name", MESSAGES)
def test_message_keeps_its_tag_fields_and_bytes(name):
    channel, tag = name.split()
    union = adapter.MESSAGE_TYPES[channel]
    assert_contains(describe_fields(get_tagged_structs(union)[tag]), MESSAGES[name]["fields"])
    for frame in map(bytes.fromhex, MESSAGES[name]["frames"]):
        encoded = adapter.encode_frame(msgspec.msgpack.decode(frame[4:], type=union))
        assert int.from_bytes(encoded[:4]) == len(encoded) - 4
        # msgspec writes a wider map header once a struct has 16 fields, so normalize the headers.
        assert msgspec.msgpack.encode(msgspec.msgpack.decode(encoded[4:])) == frame[4:]


def test_writes_keep_their_fingerprints(populated_service):
    """They hash MessagePack, which changes when a struct grows from 15 fields to 16."""
    assert_contains(observations.read_fingerprints(populated_service), load_golden("fingerprints"))


def test_config_history_keeps_its_setting_names(populated_service):
    names = observations.read_config_history_names(populated_service)
    assert_no_name_missing(names, "config_history_names")


def test_openapi_keeps_its_components_operation_ids_and_fields(populated_service):
    assert_no_name_missing(observations.read_openapi_names(populated_service), "openapi_names")


def test_limit_option_keeps_its_names(tmp_path):
    assert_no_name_missing(observations.read_limit_names(tmp_path), "limit_names")


def test_rule_names_of_causes_remain_in_the_source():
    assert_no_name_missing(observations.read_string_constants(), "rule_names")


def test_scenario_schema_keeps_its_keys(tmp_path):
    assert_no_name_missing(observations.read_scenario_keys(tmp_path), "scenario_keys")


def test_data_directories_keep_their_file_names(populated_service):
    assert_no_name_missing(observations.read_file_names(populated_service), "file_names")


def test_scenario_actions_keep_their_meaning(tmp_path):
    result = run_clew("scenario", GOLDEN_DIRECTORY / "actions.yaml", home=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_commands_load_and_keep_their_options(tmp_path):
    """Commands are imported by names in strings."""
    commands = {name.partition(" --")[0] for name in load_golden("command_options")}
    assert_no_name_missing(observations.read_command_options(commands, tmp_path), "command_options")


def test_replies_keep_their_fields(populated_service):
    """Their handlers, and many of their fields, are looked up by names in strings."""
    assert_no_name_missing(observations.read_reply_fields(populated_service), "reply_fields")


def test_metrics_keep_their_names_and_labels(populated_service):
    assert_no_name_missing(observations.read_metric_names(populated_service), "metric_names")
