from itertools import count

import pytest

from tests.agent.conftest import start_agent  # noqa: F401


class StoreFactory:
    """Creates the `clew serve` options for a new, empty SQLite or PostgreSQL store."""

    def __init__(self, directory, postgres):
        self._directory, self._postgres, self._numbers = directory, postgres, count(1)

    def create_options(self):
        """Return `--data DIR`, followed by `--database URL` on PostgreSQL."""
        options = ["--data", self._directory / f"store-{next(self._numbers)}"]
        if self._postgres:
            options += ["--database", self._postgres.create_database()]
        return options


@pytest.fixture(params=["sqlite", "postgres"])
def stores(request, tmp_path):
    postgres = request.getfixturevalue("postgres") if request.param == "postgres" else None
    return StoreFactory(tmp_path, postgres)
