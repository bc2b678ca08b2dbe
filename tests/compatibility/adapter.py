"""The only internal names that the golden tests use. After a rename, update this file alone."""

from clew.events.event_types import Event
from clew.events.public_events import build_public_events
from clew.events.records import GENESIS_HASH, Record, encode_commit
from clew.service.agent.supervisor.journal import JournalEntry, JournalHeader
from clew.service.agent.supervisor.messages import (
    Inventory,
    StatusUpdate,
    SupervisorCommand,
    encode_message,
)
from clew.service.cli.app import COMMANDS
from clew.service.wire.agent_protocol import AgentCommand, AgentMessage, ExitAcknowledgment

RECORD_TYPE = Record
EVENT_TYPE = Event
COMMAND_NAMES = list(COMMANDS)
MESSAGE_TYPES = {
    "agent_to_service": AgentMessage,
    "service_to_agent": AgentCommand,
    "agent_to_supervisor": SupervisorCommand,
    "supervisor_to_agent": Inventory | StatusUpdate,
    "supervisor_journal": JournalHeader | JournalEntry | ExitAcknowledgment,
}


def encode_commit_body(record):
    return encode_commit([record], GENESIS_HASH).body


def to_public_events(record):
    return build_public_events(record, True)


def encode_frame(message):
    return encode_message(message)
