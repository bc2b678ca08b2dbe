"""Routes for dashboard sign-in tickets."""

from ...wire.tickets import LoginTicket, RedeemedTicket, TicketSpec
from ..login_tickets import TICKET_LIFETIME_SECONDS
from ..request_context import RequestContext
from ..routing import PUBLIC, READERS, HandlerResult, RouteTable

routes = RouteTable()


@routes.add("POST", "/v1/tickets", READERS, operation_id="create_ticket")
async def create_ticket(context: RequestContext) -> HandlerResult[LoginTicket]:
    """Create a short-lived, single-use ticket that can be exchanged for the caller's token."""
    return LoginTicket(
        context.service.tickets.issue_ticket(context.secret), TICKET_LIFETIME_SECONDS
    ), context.engine.durable_position


@routes.add("POST", "/v1/tickets/redeem", PUBLIC, operation_id="redeem_ticket")
async def redeem_ticket(context: RequestContext, body: TicketSpec) -> HandlerResult[RedeemedTicket]:
    """Exchange a ticket for its token."""
    return RedeemedTicket(
        context.service.tickets.redeem_ticket(body.ticket)
    ), context.engine.durable_position
