"""Single-use tickets, with which a sign-in link passes a token to a browser."""

import secrets
import time

from ..wire.errors import NotFoundError

TICKET_LIFETIME_SECONDS = 300
# Beyond this, issuing a ticket evicts the token's oldest one.
_MAX_TICKETS_PER_TOKEN = 16


class LoginTicketStore:
    """Keeps tickets only in memory, so that a read-only service can issue them too."""

    def __init__(self, lifetime: float = TICKET_LIFETIME_SECONDS) -> None:
        self._lifetime = lifetime
        # By ticket: its token and its expiry time, oldest first.
        self._tickets: dict[str, tuple[str, float]] = {}

    def issue_ticket(self, token: str) -> str:
        now = time.monotonic()
        self._tickets = {ticket: entry for ticket, entry in self._tickets.items() if entry[1] > now}
        token_tickets = [ticket for ticket, entry in self._tickets.items() if entry[0] == token]
        if len(token_tickets) >= _MAX_TICKETS_PER_TOKEN:
            del self._tickets[token_tickets[0]]
        ticket = secrets.token_urlsafe(24)
        self._tickets[ticket] = (token, now + self._lifetime)
        return ticket

    def redeem_ticket(self, ticket: str) -> str:
        token, deadline = self._tickets.pop(ticket, ("", 0))
        if deadline <= time.monotonic():
            raise NotFoundError("the sign-in link has been used, or has expired")
        return token
