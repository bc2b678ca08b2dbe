"""Errors, each with its HTTP status and a stable `code` that programs may compare."""

from typing import Literal

# docs/api.md lists these. A released code never changes its meaning.
ErrorCode = Literal[
    "internal",
    "invalid",
    "unauthorized",
    "forbidden",
    "not_found",
    "method_not_allowed",
    "conflict",
    "gone",
    "too_large",
    "busy",
    "unavailable",
    "paused",
    "unreachable",
    "log_corrupt",
    "placement_rejected",
    "not_yet_created",
    "idempotency_key_reused",
    "id_in_use",
    "application_ended",
    "node_lost",
]


class ClewError(Exception):
    """An error that the caller can correct or retry. `detail` is a human-readable cause."""

    status = 500
    # Not an `ErrorCode`, because a newer service may send a code that this client does not know.
    code: str = "internal"

    def __init__(self, detail: str, code: ErrorCode | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        if code:
            self.code = code


class InvalidError(ClewError):
    status = 422
    code = "invalid"


class UnauthorizedError(ClewError):
    status = 401
    code = "unauthorized"


class ForbiddenError(ClewError):
    status = 403
    code = "forbidden"


class NotFoundError(ClewError):
    status = 404
    code = "not_found"


class ConflictError(ClewError):
    status = 409
    code = "conflict"


class GoneError(ClewError):
    status = 410
    code = "gone"


class TooLargeError(ClewError):
    status = 413
    code = "too_large"


class BusyError(ClewError):
    status = 429
    code = "busy"


class UnavailableError(ClewError):
    """The outcome of a write is unknown. It is safe to retry."""

    status = 503
    code = "unavailable"


_ERROR_TYPES: dict[int, type[ClewError]] = {
    **{error_type.status: error_type for error_type in ClewError.__subclasses__()},
    400: InvalidError,
    # A proxy answers 502 or 504 while the service behind it restarts.
    502: UnavailableError,
    504: UnavailableError,
}


def build_error(status: int, detail: str, code: str | None = None) -> ClewError:
    """Return the error for an HTTP `status`. Without `code`, it has the default of its class."""
    error = _ERROR_TYPES.get(status, ClewError)(detail)
    error.code = code or error.code
    return error
