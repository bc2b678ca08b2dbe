"""Paths of the files that give a client the service's address and credentials."""

import getpass
import os
from pathlib import Path

import platformdirs

DEFAULT_LISTEN = "127.0.0.1:7420"
# File names in a data directory.
TOKEN_FILE = "admin.token"
READ_ONLY_TOKEN_FILE = "read-only.token"
ADDRESS_FILE = "address"


def get_default_data_directory() -> Path:
    return Path(os.environ.get("CLEW_DATA") or platformdirs.user_data_dir("clew"))


def get_login_path() -> Path:
    return platformdirs.user_config_path("clew") / "login.json"


def write_private_file(path: Path, text: str) -> None:
    """Replace `path` atomically and durably with a file that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.unlink(missing_ok=True)
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def get_operator_name() -> str:
    """Return the OS user name. The first admin takes it, so that its jobs have a real account."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "admin"
