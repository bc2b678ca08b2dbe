import pytest

from tests.storage.backends import StorageBackend


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request, tmp_path):
    """An empty store, parametrized over SQLite and PostgreSQL."""
    if request.param == "sqlite":
        return StorageBackend(tmp_path / "data")
    return StorageBackend(None, request.getfixturevalue("postgres").create_database())


@pytest.fixture
def sqlite_backend(tmp_path):
    return StorageBackend(tmp_path / "data")
