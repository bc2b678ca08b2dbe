"""Writes the golden files: python -m tests.compatibility.generate_golden

Run it with the Python of an environment that has release 1.0.0 installed, and with the `adapter`
module of that release's names. Never regenerate the files to make a failing test pass.
"""

import json
import re
import tempfile
from pathlib import Path

import msgspec

from tests.compatibility import adapter, observations
from tests.compatibility.schemas import build_sample, describe_fields, get_tagged_structs
from tests.support.service import ServiceProcess

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def write_golden(name, value):
    (GOLDEN_DIRECTORY / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def build_samples(struct):
    return [build_sample(struct, all_fields=all_fields) for all_fields in (False, True)]


def describe_event(struct):
    samples = []
    for event in build_samples(struct):
        envelope = [5, 1_700_000_000_000_000, ["user", "ann"], event, ["key", "digest", None]]
        record = msgspec.convert(envelope, adapter.RECORD_TYPE)
        stored = adapter.encode_commit_body(record).decode()
        samples.append({"stored": stored, "public": adapter.to_public_events(record)})
    return {"fields": describe_fields(struct), "samples": samples}


def describe_message(struct):
    messages = [msgspec.convert(sample, struct.cls) for sample in build_samples(struct)]
    frames = [adapter.encode_frame(message).hex() for message in messages]
    return {"fields": describe_fields(struct), "frames": frames}


def find_rule_names():
    source = "".join(path.read_text() for path in observations.PACKAGE_DIRECTORY.rglob("*.py"))
    return sorted(set(re.findall(r'\brule\("([a-z-]+)"\)', source)))


def main():
    events = get_tagged_structs(adapter.EVENT_TYPE)
    write_golden("events", {tag: describe_event(struct) for tag, struct in events.items()})
    messages = {
        f"{channel} {tag}": describe_message(struct)
        for channel, union in adapter.MESSAGE_TYPES.items()
        for tag, struct in get_tagged_structs(union).items()
    }
    write_golden("messages", messages)
    write_golden("rule_names", find_rule_names())
    with tempfile.TemporaryDirectory() as directory, ServiceProcess(directory) as service:
        observations.send_writes(service)
        write_golden("fingerprints", observations.read_fingerprints(service))
        write_golden("config_history_names", observations.read_config_history_names(service))
        write_golden("openapi_names", observations.read_openapi_names(service))
        write_golden("limit_names", observations.read_limit_names(Path(directory)))
        write_golden("scenario_keys", observations.read_scenario_keys(Path(directory)))
        write_golden("reply_fields", observations.read_reply_fields(service))
        write_golden("metric_names", observations.read_metric_names(service))
        command_options = observations.read_command_options(adapter.COMMAND_NAMES, directory)
        write_golden("command_options", command_options)
        write_golden("file_names", observations.read_file_names(service))


if __name__ == "__main__":
    main()
