"""Events as pages and as a stream."""

import http.client
import json
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from urllib.parse import quote

import pytest

from tests.support.service import TIMEOUT, wait_until


@contextmanager
def open_stream(service, query="", token=None, **headers):
    with closing(
        http.client.HTTPConnection("127.0.0.1", service.port, timeout=TIMEOUT)
    ) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["Authorization"] = f"Bearer {token or service.token}"
        connection.request("GET", f"/v1/events/stream?{query}", headers=headers)
        with connection.getresponse() as response:
            yield response


def read_frames(response):
    """Yield (event id, event) until the stream ends."""
    for line in response:
        if line.startswith(b"id: "):
            yield line[4:].strip().decode(), json.loads(next(response).removeprefix(b"data: "))


def read_positions(response, count=None):
    return [event["position"] for _, event in islice(read_frames(response), count)]


@pytest.fixture(scope="module")
def logged_events(shared_service):
    """Return the events of two users' applications, each on a separate node."""
    admin = shared_service.create_client()
    for user, node in (("ann", "n1"), ("bob", "n2")):
        admin.register_node({"id": node, "capacity": {"cpu": 3}})
        request = {"resources": {"cpu": 1}, "count": 3, "node": node}
        admin.submit({"id": f"{user}-1", "user": user, "requests": [request]})
        wait_until(lambda: not admin.cluster().pending)
    return list(admin.events())


def test_pages_cover_contiguous_positions(shared_service, logged_events):
    listed, cursor = [], "0"
    while cursor:
        page = shared_service.send_request("GET", f"/v1/events?limit=4&cursor={cursor}").json
        listed, cursor = listed + page["items"], page["next"]

    assert listed[: len(logged_events)] == logged_events
    assert [event["position"] for event in logged_events] == list(range(1, len(logged_events) + 1))


FILTERS = {
    "type=container.allocated": lambda e: e["type"] == "container.allocated",
    "type=node.*,config.changed&type=token.*": lambda e: e["type"][:4] in ("node", "conf", "toke"),
    "application=bob-1": lambda e: e.get("application") == "bob-1",
    "user=ann": lambda e: e.get("application") == "ann-1",
    "node=n2": lambda e: e.get("node") == "n2",
    "queue=root.default&type=container.*": lambda e: e["type"].startswith("container."),
    "after=6": lambda e: e["position"] > 6,
    "since=6": lambda e: e["position"] >= 6,
    "since=1h": lambda e: True,
    "since=2000-01-01": lambda e: True,
}


@pytest.mark.parametrize(("query", "predicate"), FILTERS.items(), ids=FILTERS)
def test_filter_selects_same_events_in_page_and_stream(
    shared_service, logged_events, query, predicate
):
    query, expected = (
        f"{query}&until={len(logged_events) + 1}",
        list(filter(predicate, logged_events)),
    )

    assert shared_service.send_request("GET", f"/v1/events?{query}").json["items"] == expected
    with open_stream(shared_service, query) as response:
        assert [event for _, event in read_frames(response)] == expected


def test_since_is_inclusive_and_until_is_exclusive(shared_service, logged_events):
    since, until = logged_events[4]["at"], logged_events[-1]["at"]
    query = f"since={quote(since)}&until={until.replace('Z', '+00:00')}"
    expected = [event for event in logged_events if since <= event["at"] < until]

    assert shared_service.send_request("GET", f"/v1/events?{query}").json["items"] == expected
    with open_stream(shared_service, query) as response:
        assert [event for _, event in read_frames(response)] == expected


def test_stream_resumes_after_event_id_or_returns_410(shared_service, logged_events):
    with open_stream(shared_service, "after=6") as response:
        assert response.headers["Content-Type"] == "text/event-stream"
        id, _ = next(read_frames(response))
    for query, headers in (("after=2", {"Last_Event_ID": id}), ("", {"Last_Event_ID": "7"})):
        with open_stream(shared_service, query, **headers) as response:
            assert read_positions(response, 2) == [8, 9]
    with open_stream(shared_service, f"after={id}&limit=2") as response:
        assert read_positions(response) == [8, 9]
    for event_id in ("other:7", "99999999"):
        with open_stream(shared_service, Last_Event_ID=event_id) as response:
            assert response.status == 410


def test_lagging_subscribers_receive_every_event(shared_service, logged_events):
    admin = shared_service.create_client()
    start = admin.cluster() and admin.position
    with (
        open_stream(shared_service, f"after={start}") as unfiltered,
        open_stream(shared_service, f"after={start}&application=last") as by_application,
        open_stream(shared_service, f"after={start}&user=zed") as by_user,
    ):
        for count in (1, 12_000, 2):
            admin.cancel(admin.submit({"requests": [{"resources": {"x": 1}, "count": count}]}).id)
        admin.submit({"id": "last", "user": "zed", "keep_open": True})
        end = admin.position

        assert read_positions(unfiltered, end - start) == list(range(start + 1, end + 1))
        assert read_positions(by_application, 1) == read_positions(by_user, 1) == [end]


def test_stream_from_any_position_matches_pages(shared_service):
    admin = shared_service.create_client()
    start = admin.cluster() and admin.position
    # A live subscriber leaves a partial block in the cache, and a long command makes large frames.
    with open_stream(shared_service, f"after={start}") as live:
        for count, argument in ((2500, "short"), (40, "long" * 1000), (700, "short")):
            request = {"resources": {"x": 1}, "count": count, "command": [argument]}
            admin.cancel(admin.submit({"requests": [request], "user": "wendy"}).id)
        events = list(admin.events(after=start))
        assert [event for _, event in islice(read_frames(live), len(events))] == events

        for skipped, count in ((2490, 70), (0, 1), (999, 2002), (len(events) - 1, 1)):
            after, until = start + skipped, start + skipped + count + 1
            for query in (f"limit={count}", f"until={until}", f"until={until}&user=wendy"):
                with open_stream(shared_service, f"after={after}&{query}") as response:
                    assert [event for _, event in read_frames(response)] == events[skipped:][:count]


def test_cached_event_shows_command_only_to_authorized_subscribers(shared_service):
    admin = shared_service.create_client()
    tokens = {user: shared_service.create_token(user) for user in ("owner", "other")}
    query = f"after={admin.cluster() and admin.position}&type=container.requested"

    def is_command_visible(token):
        with open_stream(shared_service, query, token) as response:
            return "launch" in next(read_frames(response))[1]

    with open_stream(shared_service, query):
        request = {"resources": {"x": 1}, "command": ["secret"]}
        admin.submit({"user": "owner", "requests": [request]})
        reader_tokens = (None, tokens["other"], tokens["owner"], tokens["other"])
        assert list(map(is_command_visible, reader_tokens)) == [True, False, True, False]


def test_stream_ends_when_token_is_revoked_or_expires(shared_service):
    admin = shared_service.create_client()
    revoked, short_lived = admin.create_token("eve"), admin.create_token("fay", expires=2)
    after = f"after={admin.position}"
    with open_stream(shared_service, after, short_lived.token) as expiring:
        with open_stream(shared_service, after, revoked.token) as response:
            admin.revoke_token(revoked.id)
            assert read_positions(response) == []
        # On a slow machine, the token may expire before the stream is opened.
        assert expiring.status == 401 or read_positions(expiring) in ([], [admin.position])


def test_streams_are_limited_and_closed_on_shutdown(start_service):
    service = start_service("--limit", "streams=2")
    user = service.create_token("eve")
    with ExitStack() as stack:
        opened = [
            stack.enter_context(open_stream(service, "", token))
            for token in (user, user, None, None)
        ]
        assert [response.status for response in opened] == [200, 429, 200, 429]
        assert opened[-1].headers["Retry-After"] == "1"
    wait_until(lambda: service.send_request("GET", "/v1/events/stream?until=1").status == 200)

    with open_stream(service) as response:
        assert read_positions(response, 4) == [1, 2, 3, 4]
        assert service.stop() == 0
        assert read_positions(response) == []
    assert service.stderr == ""
