"""Routes that create, list, revoke and identify tokens."""

from ....projections.state.cluster import Cluster
from ...engine.commands.tokens import CreateToken, RevokeToken
from ...engine.views import to_token_info
from ...wire.queries import PageQuery
from ...wire.requests import Id, IssuedToken, TokenSpec
from ...wire.responses import EmptyResponse, Identity, Page, TokenInfo
from ..pagination import get_page_by_name
from ..request_context import RequestContext
from ..routing import ADMINS, ALL_ROLES, HandlerResult, RouteTable

routes = RouteTable()


@routes.add("GET", "/v1/whoami", ALL_ROLES, operation_id="whoami")
async def get_identity(context: RequestContext) -> HandlerResult[Identity]:
    """Get the user, role and groups of the caller's token."""
    caller = context.caller
    return Identity(
        caller.user, caller.role, caller.groups, caller.node
    ), context.engine.durable_position


@routes.add("POST", "/v1/tokens", ADMINS, operation_id="create_token")
async def create_token(context: RequestContext, body: TokenSpec) -> HandlerResult[IssuedToken]:
    """Create a token. Only this response contains its secret; the response to a retry does not."""
    return await context.execute_command(CreateToken(body))


@routes.add("GET", "/v1/tokens", ADMINS, operation_id="list_tokens")
async def list_tokens(context: RequestContext, query: PageQuery) -> HandlerResult[Page[TokenInfo]]:
    """List the tokens that have not been revoked, without their secrets."""

    def build_response(cluster: Cluster) -> Page[TokenInfo]:
        tokens = {token.id: token for token in cluster.tokens.values()}
        return get_page_by_name(tokens, query, to_token_info)

    return await context.read_state(build_response)


@routes.add("DELETE", "/v1/tokens/{id}", ADMINS, operation_id="revoke_token")
async def revoke_token(context: RequestContext, id: Id) -> HandlerResult[EmptyResponse]:
    """Revoke a token, and close its open streams."""
    _, position = await context.execute_command(RevokeToken(id))
    return EmptyResponse(), position
