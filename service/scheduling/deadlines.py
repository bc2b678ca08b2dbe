"""Timers for leases, gang timeouts and the removal of idle dynamic queues."""

from itertools import takewhile

from ...events import event_types
from ...events.records import Cause
from ...events.units import SECOND, to_microseconds
from ...projections.state.queues import Queue
from ...projections.state.workloads import WAITING_STATES, Application, Request
from . import lifecycle
from .event_emitter import EventEmitter, create_rule_cause
from .timers import TimerRegistry, Timers

_LEASE = create_rule_cause("lease")
_GANG_TIMEOUT = create_rule_cause("gang-timeout")
_IDLE = create_rule_cause("idle-queue")

# How long an empty dynamic queue is kept.
_IDLE_QUEUE_TIMEOUT = 10 * SECOND


class Deadlines:
    """The cluster-wide timers. None fires while the service is paused."""

    def __init__(self, emitter: EventEmitter, timers: TimerRegistry) -> None:
        self._emitter = emitter
        self._leases: Timers[Application] = timers.create_timers()
        self._gangs: Timers[Request] = timers.create_timers()
        self._queues: Timers[Queue] = timers.create_timers()

    def watch_lease(self, application: Application) -> None:
        """Set or cancel the timer of an application's lease."""
        deadline = application.lease_deadline
        if deadline is None or application.outcome:
            self._leases.cancel(application)
        else:
            self._leases.set_timer(application, deadline, application.sequence)

    def watch_gang(self, request: Request) -> None:
        """Set or cancel the timer of a request's `gang_timeout`."""
        deadline = request.gang_deadline
        if deadline is None or not request.equivalence_class:
            self._gangs.cancel(request)
        else:
            self._gangs.set_timer(request, deadline, request.serial)

    def watch_queue(self, leaf: Queue) -> None:
        """Set the removal timer of each empty dynamic or draining queue from `leaf` up."""
        for queue in leaf.path_to_root:
            if (queue.dynamic or queue.draining) and not queue.application_count:
                at = queue.idle_since + (0 if queue.draining else _IDLE_QUEUE_TIMEOUT)
                self._queues.set_timer(queue, at, (queue.partition.name, queue.path))

    def restart_overdue(self, cause: Cause, renewal_time: int) -> None:
        """Restart the leases and gang timeouts that ran out while the service was not listening.

        So is a lease that leaves its owner less than `renewal_time`, or half the lease, to renew.
        """
        now = self._emitter.now
        leases = takewhile(lambda timer: timer[0] < now + renewal_time, self._leases)
        gangs = takewhile(lambda timer: timer[0] < now, self._gangs)
        expiring = [
            application
            for deadline, _, application in leases
            if deadline < now + to_microseconds(application.spec.lease or 0) // 2
        ]
        self._restart_timers(expiring, [request for _, _, request in gangs], cause)

    def restart_all(self, cause: Cause) -> None:
        """Restart every lease and gang timeout, as at the end of a pause."""
        applications = [application for _, _, application in self._leases]
        self._restart_timers(applications, [request for _, _, request in self._gangs], cause)

    def _restart_timers(
        self, leased: list[Application], gangs: list[Request], cause: Cause
    ) -> None:
        has_gang = dict.fromkeys(leased, False) | {request.application: True for request in gangs}
        for application, restarts_gang_timeout in has_gang.items():
            event = event_types.ApplicationRenewed(application.id, restarts_gang_timeout)
            self._emitter.emit(event, cause)
            if restarts_gang_timeout:
                for request in {c.request for c in application.containers.values()}:
                    self.watch_gang(request)

    def is_due(self) -> bool:
        if self._emitter.cluster.paused_at is not None:
            return False
        now = self._emitter.now
        for timers in (self._leases, self._gangs, self._queues):
            if timers.next_deadline is not None and timers.next_deadline <= now:
                return True
        return False

    def fire_next(self) -> None:
        """Handle one timer that is due."""
        emitter = self._emitter
        for application in self._leases.pop_due(emitter.now, limit=1):
            return lifecycle.end_application(emitter, application, "failed", _LEASE, "expired")
        for request in self._gangs.pop_due(emitter.now, limit=1):
            gang, members = request.options.gang, request.application.containers.values()
            waiting = [
                c for c in members if c.state in WAITING_STATES and c.request.options.gang == gang
            ]
            message = f"gang {gang} did not start within {request.options.gang_timeout:g} s"
            return lifecycle.release_containers(
                emitter, waiting, _GANG_TIMEOUT, "expired", message=message
            )
        for queue in self._queues.pop_due(emitter.now, limit=1):
            partition = queue.partition
            exists = emitter.cluster.partitions.get(partition.name) is partition
            if exists and queue.exists and not queue.application_count:
                emitter.emit(event_types.QueueRemoved(partition.name, queue.path), _IDLE)
        return None
