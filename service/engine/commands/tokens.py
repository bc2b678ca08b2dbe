"""Authentication, and the commands on tokens. The log stores only the hashes of secrets."""

import hashlib
import secrets

from ....events import event_types
from ....events.units import Instant
from ....projections.state.cluster import Cluster
from ...wire.errors import (
    ConflictError,
    InvalidError,
    NotFoundError,
    UnauthorizedError,
    UnavailableError,
)
from ...wire.requests import IssuedToken, TokenSpec
from ...wire.time_parsing import parse_future_time
from .transaction import Caller, Command, Transaction

_PAUSED_MESSAGE = (
    "the service is paused, because its log was restored: until `clew resume`, only node tokens "
    "and the new admin token work (CLEW_ADMIN_TOKEN, or admin.token in the data directory)"
)


def generate_secret() -> str:
    return f"clew_{secrets.token_urlsafe(32)}"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def authenticate_token(cluster: Cluster, secret: str, now: Instant) -> Caller:
    """Return the caller that `secret` identifies. Raise if it is unknown, expired or suspended."""
    token = cluster.tokens.get(hash_secret(secret))
    if token is None:
        raise UnauthorizedError("the token is not known, or has been revoked")
    if token.expires is not None and token.expires <= now:
        raise UnauthorizedError("the token has expired")
    is_suspended = token.role not in ("admin", "node") or token.id in cluster.suspended_tokens
    if cluster.paused_at is not None and is_suspended:
        raise UnavailableError(_PAUSED_MESSAGE, "paused")
    return Caller(token.user, token.role, token.groups, token.node)


class CreateToken(Command[IssuedToken]):
    kind = "CreateToken"
    response_type = IssuedToken

    spec: TokenSpec
    # Set only for the operator's admin token. If None, a secret is generated.
    secret: str | None = None

    def run(self, tx: Transaction) -> IssuedToken:
        tx.require_admin("create tokens")
        spec = self.spec
        if (spec.role == "node") != (spec.node is not None):
            raise InvalidError("node: a token names a node if, and only if, its role is node")
        user = spec.user or spec.node
        if user is None:
            raise InvalidError("user: a token needs a user")
        tx.check_entry_count(spec.groups, "groups")
        expires = (
            None if spec.expires is None else parse_future_time(spec.expires, "expires", tx.now)
        )
        secret = self.secret or generate_secret()
        id = f"token-{secrets.token_hex(6)}"
        hash = hash_secret(secret)
        # An absolute time parses to the same expiry for any `now`, and a duration does not.
        is_absolute = spec.expires is not None and expires == parse_future_time(
            spec.expires, "expires", tx.now - 1
        )
        tx.emit(
            event_types.TokenCreated(
                id, hash, user, spec.role, spec.groups, spec.node, expires, is_absolute
            )
        )
        return IssuedToken(id, secret)

    def redact_response(self, response: IssuedToken) -> IssuedToken:
        return IssuedToken(response.id)


class IssueAdminToken(Command[None]):
    """Create an admin token with `secret` that is valid immediately, even during a pause."""

    kind = "IssueAdminToken"

    user: str
    secret: str

    def run(self, tx: Transaction) -> None:
        tx.require_admin("create tokens")
        if previous := tx.cluster.tokens.get(hash_secret(self.secret)):
            tx.emit(event_types.TokenRevoked(previous.id))
        CreateToken(TokenSpec(self.user, role="admin"), self.secret).run(tx)


class RevokeToken(Command[None]):
    kind = "RevokeToken"

    id: str

    def run(self, tx: Transaction) -> None:
        tx.require_admin("revoke tokens")
        tokens = {token.id: token for token in tx.cluster.tokens.values()}
        token = tokens.pop(self.id, None)
        if token is None:
            raise NotFoundError(f"there is no token {self.id}")
        has_permanent_admin = any(
            other.role == "admin" and other.expires is None for other in tokens.values()
        )
        if token.role == "admin" and not has_permanent_admin:
            raise ConflictError("create another admin token that does not expire first")
        tx.emit(event_types.TokenRevoked(self.id))
