"""Structured log entries for HTTP requests, and for events that matter to an operator."""

import logging

from aiohttp import web
from aiohttp.abc import AbstractAccessLogger

from ...events import event_types
from ...events.public_events import TYPE_NAMES
from ...events.records import Record

logger = logging.getLogger("clew.events")

_INFO, _WARNING = logging.INFO, logging.WARNING
# Log level and logged fields by event type. No field holds a command, a hash or a file.
_LOGGED_EVENTS: dict[type, tuple[int, tuple[str, ...]]] = {
    event_types.ServiceStarted: (_INFO, ("version", "incarnation")),
    event_types.ServicePaused: (_WARNING, ()),
    event_types.ServiceResumed: (_INFO, ()),
    event_types.ConfigChanged: (_INFO, ("from_file",)),
    event_types.TokenCreated: (_INFO, ("id", "user", "role")),
    event_types.TokenRevoked: (_INFO, ("id",)),
    event_types.NodeDrained: (_INFO, ("node",)),
    event_types.NodeUndrained: (_INFO, ("node",)),
    event_types.NodeRemoved: (_INFO, ("node",)),
    event_types.NodeLost: (_WARNING, ("node",)),
    event_types.DeviceChanged: (_WARNING, ("node", "device", "healthy")),
    event_types.QueueExceeded: (_WARNING, ("partition", "queue")),
    event_types.ContainerPreempted: (_INFO, ("application", "containers", "by")),
}


def log_significant_events(records: list[Record], commit_seconds: float) -> None:
    """Log each committed event whose type is in `_LOGGED_EVENTS`. This is a commit listener."""
    if not logger.isEnabledFor(_WARNING):
        return
    for record in records:
        event = record.event
        if log_entry := _LOGGED_EVENTS.get(type(event)):
            level, field_names = log_entry
            fields = {name: getattr(event, name) for name in field_names}
            fields |= {"position": record.position, "cause": record.cause.name}
            logger.log(level, TYPE_NAMES[type(event)], extra={"fields": fields})


class AccessLogger(AbstractAccessLogger):
    """Logs each request without its query string and headers, which might contain a secret."""

    def log(self, request: web.BaseRequest, response: web.StreamResponse, time: float) -> None:
        fields = {
            "remote": request.remote,
            "method": request.method,
            "path": request.rel_url.raw_path,
            "status": response.status,
            "seconds": round(time, 4),
        }
        self.logger.info("%s %s %s %s %ss", *fields.values(), extra={"fields": fields})
