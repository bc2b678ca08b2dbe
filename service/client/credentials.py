"""Resolves the service's URLs and token. A stored token is sent only to its own URLs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from ..common.paths import (
    ADDRESS_FILE,
    DEFAULT_LISTEN,
    TOKEN_FILE,
    get_default_data_directory,
    get_login_path,
    write_private_file,
)
from ..wire.errors import InvalidError

Addresses = str | Sequence[str]


class Login(Struct, frozen=True):
    """Connection settings. The field names are the keys of the saved login file."""

    urls: tuple[str, ...]
    token: str | None = None
    # A PEM file of CA certificates, which replace the system's trust store.
    ca: str | None = None


def find_login(url: Addresses | None, token: str | None, ca: str | Path | None) -> Login:
    """Resolve the connection settings.

    In order of precedence: the arguments; CLEW_URL, CLEW_TOKEN and CLEW_CA; the file saved by `clew
    login`; and the service in the default data directory.
    """
    url = url or os.environ.get("CLEW_URL")
    token = token or os.environ.get("CLEW_TOKEN")
    ca = ca or os.environ.get("CLEW_CA")
    stored = [login for login in (_read_saved_login(), _read_local_login()) if login]
    urls = parse_urls(url) if url else stored[0].urls
    matching_login = next((login for login in stored if set(urls) <= set(login.urls)), Login(urls))
    token = (token or matching_login.token or "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InvalidError("the token contains whitespace or characters outside printable ASCII")
    return Login(urls, token or None, str(ca) if ca else matching_login.ca)


def parse_urls(addresses: Addresses) -> tuple[str, ...]:
    parts = addresses.split(",") if isinstance(addresses, str) else addresses
    return tuple(_parse_url(part.strip()) for part in parts if part.strip()) or (_parse_url(""),)


def _parse_url(text: str) -> str:
    try:
        url = urlsplit(text)
        is_plain = re.fullmatch(r"[!-~]+", text) and not (url.query or url.fragment or url.username)
        if is_plain and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/')}"
    except ValueError:
        pass
    raise InvalidError(f"{text[:200]!r} is not an address such as http://{DEFAULT_LISTEN}")


def save_login(login: Login) -> Path:
    path = get_login_path()
    write_private_file(path, msgspec.json.encode(login).decode() + "\n")
    return path


def _read_saved_login() -> Login | None:
    path = get_login_path()
    if not (text := _read_optional_file(path)):
        return None
    try:
        saved = msgspec.json.decode(text, type=Login)
    except msgspec.DecodeError as error:
        raise InvalidError(f"{path} is corrupt ({error}): run `clew logout`") from None
    return Login(parse_urls(saved.urls), saved.token, saved.ca)


def _read_local_login() -> Login:
    """Return the last address and the admin token of the service in the default data directory."""
    data = get_default_data_directory()
    if address := _read_optional_file(data / ADDRESS_FILE):
        return Login(parse_urls(address), _read_optional_file(data / TOKEN_FILE))
    return Login((f"http://{DEFAULT_LISTEN}",))


def _read_optional_file(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig", "replace").strip()
    except OSError:
        return None
