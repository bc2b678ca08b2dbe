"""Reads the cluster address and the user's credentials from kubeconfig files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from ..common.yaml.loader import load_yaml
from ..wire.errors import InvalidError

# Impersonation, and authentication methods that kubectl itself has removed.
_UNSUPPORTED_USER_KEYS = ("as", "as-uid", "as-groups", "auth-provider", "username")
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class KubeconfigCluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class ExecEnvVar(Struct):
    name: str
    value: str


class ExecConfig(Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] | None = None
    env: list[ExecEnvVar] | None = None
    provide_cluster_info: bool = False


class KubeconfigUser(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: ExecConfig | None = None


class _NamedEntry(Struct):
    name: str
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _KubeconfigFile(Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_NamedEntry] | None = None
    users: list[_NamedEntry] | None = None
    contexts: list[_NamedEntry] | None = None


def read_kubeconfig(
    paths: Sequence[Path], context: str | None = None
) -> tuple[KubeconfigCluster, KubeconfigUser]:
    """Merge `paths`. As in kubectl, the first file to define a name or current-context wins."""
    files = {path: _read_file(path) for path in paths}
    source = ", ".join(map(str, paths))

    def find_entry(kind: str, name: object) -> dict[str, Any]:
        for path, file in files.items():
            for entry in getattr(file, f"{kind}s") or ():
                if entry.name == name:
                    return _resolve_paths(getattr(entry, kind) or {}, path.absolute().parent)
        raise InvalidError(f"{source}: there is no {kind} {name!r}")

    context = context or next(filter(None, (f.current_context for f in files.values())), None)
    if not context:
        raise InvalidError(f"{source}: there is no current-context, so give --context")
    context_entry = find_entry("context", context)
    user = find_entry("user", context_entry["user"]) if context_entry.get("user") else {}
    if unsupported_key := next((key for key in _UNSUPPORTED_USER_KEYS if user.get(key)), None):
        raise InvalidError(
            f"{source}: {unsupported_key} is not supported: "
            "use a token, a certificate or an exec plugin"
        )
    try:
        cluster = find_entry("cluster", context_entry.get("cluster"))
        return msgspec.convert(cluster, KubeconfigCluster), msgspec.convert(user, KubeconfigUser)
    except msgspec.ValidationError as error:
        raise InvalidError(f"{source}: context {context!r}: {error}") from None


def _read_file(path: Path) -> _KubeconfigFile:
    document = load_yaml(path.read_bytes(), str(path))
    try:
        # The YAML document's converter would quote the invalid value, which may be a secret.
        return msgspec.convert(document.value or {}, _KubeconfigFile)
    except msgspec.ValidationError as error:
        raise InvalidError(f"{path}: it is not a kubeconfig: {error}") from None


def _resolve_paths(entry: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return a copy of `entry` with its relative paths resolved against `directory`."""
    entry = entry | {key: str(directory / str(entry[key])) for key in _PATH_KEYS if entry.get(key)}
    plugin = entry.get("exec")
    if isinstance(plugin, dict) and "/" in str(plugin.get("command")):
        entry["exec"] = plugin | {"command": str(directory / str(plugin["command"]))}
    return entry
