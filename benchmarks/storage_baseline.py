"""The storage baseline: commit throughput with the same libraries and no scheduler."""

import hashlib
import tempfile
import time

import orjson
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine


async def measure_commit_baseline(event_count: int, events_per_commit: int) -> float:
    """Return the events per second that are built, encoded, hash-chained and synced.

    Each commit is one row with `events_per_commit` events.
    """
    with tempfile.TemporaryDirectory(prefix="clew-bench-") as directory:
        engine = create_async_engine(f"sqlite+aiosqlite:///{directory}/baseline.db")
        async with engine.connect() as connection:
            await connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            await connection.exec_driver_sql("PRAGMA synchronous=FULL")
            await connection.exec_driver_sql(
                "CREATE TABLE log (id INTEGER PRIMARY KEY, hash, body)"
            )
            insert, hash = text("INSERT INTO log VALUES (:id, :hash, :body)"), b""
            started = time.perf_counter()
            for first in range(0, event_count, events_per_commit):
                numbers = range(first, first + events_per_commit)
                body = orjson.dumps([_build_event(number) for number in numbers])
                hash = hashlib.sha256(hash + body).digest()
                await connection.execute(insert, {"id": first, "hash": hash, "body": body})
                await connection.commit()
            seconds = time.perf_counter() - started
        await engine.dispose()
    return event_count / seconds


def _build_event(number: int) -> dict[str, object]:
    return {"type": "container.allocated", "container": f"c{number}", "node": f"n{number % 5000}"}
