"""What a command inherits from the process that submits it: environment, umask and limits."""

import os
import re
from collections.abc import Mapping

from ..wire.agent_protocol import CREDENTIAL_VARIABLES
from ..wire.byte_escapes import escape_bytes
from ..wire.requests import RequestSpec, RlimitName

# `memlock` and `nproc` stay the node's: a login host's default would break RDMA, and the process
# limit counts all of a user's processes on one host.
_INHERITED_RLIMITS: tuple[RlimitName, ...] = (
    "as",
    "core",
    "cpu",
    "data",
    "fsize",
    "nofile",
    "stack",
)
# These describe the submitter's host or login session.
_HOST_VARIABLE = re.compile(
    r"HOST|HOSTNAME|OLDPWD|(WAYLAND_)?DISPLAY|XAUTHORITY|DBUS_SESSION_BUS_ADDRESS"
    r"|SSH_(AGENT_PID|AUTH_SOCK|CLIENT|CONNECTION|TTY)|GPG_TTY|TMUX(_PANE)?|STY"
    r"|XDG_(RUNTIME_DIR|SEAT|VTNR|SESSION_\w+)|INVOCATION_ID|JOURNAL_STREAM|NOTIFY_SOCKET"
)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# A shorter token, which an operator chose, may occur in a path by chance.
_MIN_SUBSTRING_SECRET_LENGTH = 12


def get_inherited_environment(token: str | None, cwd: str) -> dict[str, str]:
    """Return this environment without host-specific variables, `token` and other credentials."""
    secrets = [*filter(None, {token, *map(os.environ.get, ("CLEW_TOKEN", "CLEW_ADMIN_TOKEN"))})]
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in CREDENTIAL_VARIABLES
        and not _HOST_VARIABLE.fullmatch(name)
        and not any(_contains_secret(value, secret) for secret in secrets)
    }
    if "PWD" in environment and os.path.realpath(environment["PWD"]) != os.path.realpath(cwd):
        environment["PWD"] = cwd
    return environment


def _contains_secret(value: str, secret: str) -> bool:
    if len(secret) >= _MIN_SUBSTRING_SECRET_LENGTH:
        return secret in value
    return secret == value.strip()


def get_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def get_rlimits() -> dict[RlimitName, int]:
    """Return this process's soft limits, with -1 for unlimited. Windows has none."""
    try:
        import resource
    except ImportError:
        return {}
    limits: dict[RlimitName, int] = {}
    for name in _INHERITED_RLIMITS:
        soft_limit, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        limits[name] = -1 if soft_limit == resource.RLIM_INFINITY else max(soft_limit, -1)
    return limits


def set_launch(request: RequestSpec, command: list[str], cwd: str, env: Mapping[str, str]) -> None:
    """Set the launch fields of `request`, so that the node gets the bytes that this process did."""
    texts = [*command, cwd, *env, *env.values()]
    request.byte_escapes = any(_UNDECODED_BYTE.search(_decode_as_utf8(text)) for text in texts)

    def encode_text(text: str) -> str:
        decoded = _decode_as_utf8(text)
        return escape_bytes(decoded) if request.byte_escapes else decoded

    request.command = tuple(map(encode_text, command))
    request.cwd = encode_text(cwd)
    request.env = {encode_text(name): encode_text(value) for name, value in env.items()}


def _decode_as_utf8(text: str) -> str:
    """Undo the locale's decoding, because the node encodes `text` as UTF-8."""
    return os.fsencode(text).decode(errors="surrogateescape")
