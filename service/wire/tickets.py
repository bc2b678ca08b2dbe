"""Request and response bodies for dashboard sign-in tickets."""

from msgspec import Struct

from .requests import Name, RequestBody


class LoginTicket(Struct):
    ticket: str
    # Seconds.
    expires_in: int


class TicketSpec(RequestBody):
    ticket: Name


class RedeemedTicket(Struct):
    token: str
