"""Resolution of a client's URL and token. No test here opens a connection."""

import pytest

from clew.service.client import InvalidError
from clew.service.client.credentials import Login, find_login, save_login
from clew.service.common.paths import get_default_data_directory, write_private_file
from tests.support.service import make_isolated_environment

LOCAL, SAVED, OTHER = "http://127.0.0.1:1", "https://saved.test", "https://other.test"


@pytest.fixture(autouse=True)
def local_service(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", make_isolated_environment(tmp_path))
    write_private_file(get_default_data_directory() / "address", LOCAL + "\n")
    write_private_file(get_default_data_directory() / "admin.token", "local\n")


def test_credential_sources_are_used_in_precedence_order(monkeypatch):
    assert find_login(None, None, None) == Login((LOCAL,), "local")
    path = save_login(Login((SAVED,), "saved", "/ca.pem"))
    assert path.stat().st_mode & 0o077 == 0
    assert find_login(None, None, None) == Login((SAVED,), "saved", "/ca.pem")
    monkeypatch.setenv("CLEW_URL", f"{OTHER},{SAVED}")
    monkeypatch.setenv("CLEW_TOKEN", "variable")
    assert find_login(None, None, None) == Login((OTHER, SAVED), "variable")
    assert find_login(LOCAL, "given", None) == Login((LOCAL,), "given")


@pytest.mark.parametrize(
    ("url", "token"),
    [
        (LOCAL + "/", "local"),
        (SAVED.upper(), "saved"),
        (OTHER, None),
        ("http://127.0.0.1:2", None),
        ("http://saved.test", None),
        (f"{LOCAL},{OTHER}", None),
    ],
)
def test_stored_token_is_used_only_for_its_url(url, token):
    save_login(Login((SAVED,), "saved"))

    assert find_login(url, None, None).token == token


@pytest.mark.parametrize(
    "url", ["host:7420", "ftp://h", "http://h:x", "http://u:p@h", ",", "http://"]
)
def test_invalid_url_is_rejected(url):
    with pytest.raises(InvalidError, match="is not an address such as"):
        find_login(url, None, None)
