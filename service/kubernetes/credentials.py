"""Tokens and certificates for the API server, reloaded as they rotate."""

import asyncio
import math
import os
import re
import ssl
import tempfile
import time
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from ..wire.errors import InvalidError, UnauthorizedError
from .kubeconfig import ExecConfig, KubeconfigCluster, KubeconfigUser, read_kubeconfig

# In seconds: the interval between file reloads, the exec plugin's timeout, and how long before its
# expiry a credential is refreshed.
_RELOAD_INTERVAL, _PLUGIN_TIMEOUT, _EXPIRY_MARGIN = 60, 60, 10

_CertificateAndKey = tuple[bytes, bytes]


class ClientAuth(Struct, frozen=True, eq=False):
    """The headers and TLS context that authenticate a request, valid until `expiry_time`."""

    headers: dict[str, str]
    tls: ssl.SSLContext
    expiry_time: float


class _ExecCredentialStatus(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct):
    status: _ExecCredentialStatus


class CredentialProvider:
    """Loads and caches the `ClientAuth` of a kubeconfig user."""

    def __init__(self, cluster: KubeconfigCluster, user: KubeconfigUser) -> None:
        if not _is_server_url(cluster.server):
            raise InvalidError("server: it is not an address such as https://host:6443")
        self.cluster, self._user = cluster, user
        self._auth: ClientAuth | None = None
        self._refresh_lock = asyncio.Lock()
        # aiohttp pools connections by TLS context, so reuse it until the certificates change.
        self._cached_tls: tuple[object, ssl.SSLContext] | None = None

    async def get_auth(self, rejected: ClientAuth | None = None) -> ClientAuth:
        """Return the cached credentials, reloaded if they have expired or are `rejected`."""
        cached = self._auth
        if cached and cached is not rejected and time.time() < cached.expiry_time:
            return cached
        async with self._refresh_lock:
            if self._auth is None or self._auth is cached:
                self._auth = await self._load_auth()
            return self._auth

    async def _load_auth(self) -> ClientAuth:
        user, expiry_time = self._user, time.time() + _RELOAD_INTERVAL
        token = Path(user.token_file).read_text("utf-8-sig") if user.token_file else user.token
        key_pair = (
            _read_inline_or_file(user.client_certificate_data, user.client_certificate),
            _read_inline_or_file(user.client_key_data, user.client_key),
        )
        if user.exec and not token:
            issued = await self._run_exec_plugin(user.exec)
            token, expiry = issued.token, issued.expiration_timestamp
            expiry_time = expiry.timestamp() - _EXPIRY_MARGIN if expiry else math.inf
            if issued.client_certificate_data:
                key_pair = (
                    issued.client_certificate_data.encode(),
                    issued.client_key_data.encode(),
                )
        token = (token or "").strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise InvalidError(
                "the Kubernetes token contains characters other than printable ASCII"
            )
        # As in kubectl, the token is never sent without TLS.
        is_sent = token and self.cluster.server.startswith("https:")
        headers = {"Authorization": f"Bearer {token}"} if is_sent else {}
        return ClientAuth(headers, self._get_tls_context(key_pair), expiry_time)

    def _get_tls_context(self, key_pair: _CertificateAndKey) -> ssl.SSLContext:
        cluster = self.cluster
        ca_data = _read_inline_or_file(
            cluster.certificate_authority_data, cluster.certificate_authority
        )
        if self._cached_tls and self._cached_tls[0] == (ca_data, key_pair):
            return self._cached_tls[1]
        try:
            context = ssl.create_default_context(cadata=ca_data.decode("ascii", "ignore") or None)
            # Python 3.13 enables strict verification, which the CA certificates of older clusters
            # fail.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if cluster.insecure_skip_tls_verify:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            if any(key_pair):
                # `ssl` loads a key only from a file. This one has mode 0600.
                with tempfile.NamedTemporaryFile() as file:
                    file.write(b"\n".join(key_pair))
                    file.flush()
                    context.load_cert_chain(file.name, password="")
        except ssl.SSLError as error:
            raise InvalidError(f"a Kubernetes certificate or key is not usable: {error}") from None
        self._cached_tls = ((ca_data, key_pair), context)
        return context

    async def _run_exec_plugin(self, plugin: ExecConfig) -> _ExecCredentialStatus:
        spec: dict[str, object] = {"interactive": False}
        if plugin.provide_cluster_info:
            spec["cluster"] = self.cluster
        exec_info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        variables = {variable.name: variable.value for variable in plugin.env or ()}
        variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(exec_info).decode()
        name = f"the credential plugin {plugin.command}"
        try:
            process = await asyncio.create_subprocess_exec(
                plugin.command,
                *plugin.args or (),
                env=os.environ | variables,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            raise UnauthorizedError(f"{name} cannot be run: {error.strerror}") from None
        try:
            output, _ = await asyncio.wait_for(process.communicate(), _PLUGIN_TIMEOUT)
            if process.returncode:
                raise UnauthorizedError(f"{name} exited with status {process.returncode}")
            return msgspec.json.decode(output, type=_ExecCredential).status
        except TimeoutError:
            raise UnauthorizedError(f"{name} timed out after {_PLUGIN_TIMEOUT} s") from None
        except msgspec.DecodeError as error:
            raise UnauthorizedError(f"{name} printed no ExecCredential: {error}") from None
        finally:
            if process.returncode is None:
                process.kill()


def find_credentials(
    kubeconfig: Path | None, context: str | None, service_account_directory: Path
) -> CredentialProvider:
    """Use the first of `kubeconfig`, KUBECONFIG, the pod's service account and ~/.kube/config."""
    environment_paths = [
        Path(name) for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name
    ]
    paths = (
        [kubeconfig]
        if kubeconfig
        else [path for path in environment_paths if path.exists()] or environment_paths
    )
    if not (paths or context) and (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        host = f"[{host}]" if ":" in host else host
        server = f"https://{host}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}"
        cluster = KubeconfigCluster(
            server, certificate_authority=str(service_account_directory / "ca.crt")
        )
        return CredentialProvider(
            cluster, KubeconfigUser(token_file=str(service_account_directory / "token"))
        )
    default = Path.home() / ".kube" / "config"
    if not (paths or default.exists()):
        raise InvalidError("no cluster is known: give --kubeconfig, set KUBECONFIG or run in a pod")
    return CredentialProvider(*read_kubeconfig(paths or [default], context))


def _is_server_url(server: str) -> bool:
    try:
        url = urlsplit(server)
        has_host = url.hostname and url.port != 0 and url.username is None
    except ValueError:
        return False
    return bool(has_host and re.fullmatch(r"https?://[!-~]+", server))


def _read_inline_or_file(data: bytes | None, path: str | None) -> bytes:
    return data or (Path(path).read_bytes() if path else b"")
