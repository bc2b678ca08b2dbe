"""A browser and a small cluster with history, shared by the tests of a module."""

import json
from dataclasses import dataclass

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.page_object import MARKUP, DashboardTab
from tests.support.programs import require_program
from tests.support.service import TIMEOUT, ServiceProcess, wait_until

QUEUES = {
    "name": "root",
    "submitacl": "*",
    "properties": {"preemption.delay": "0s", "preemption.grace": "0s", "reservation.delay": "0s"},
    "queues": [
        {"name": "batch", "resources": {"guaranteed": {"cpu": 2}, "max": {"cpu": 7}}},
        {"name": "web", "resources": {"guaranteed": {"cpu": 6}}},
    ],
}


@dataclass
class SampleCluster:
    service: ServiceProcess
    # Positions: before any node, and just before the preemption.
    empty_position: int
    pre_preemption_position: int


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium")
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def sample_cluster(tmp_path_factory):
    """`training` has six of eight cores, until `site` preempts two and `large` reserves a node."""
    directory = tmp_path_factory.mktemp("world")
    (directory / "queues.yaml").write_text(json.dumps({"partitions": [{"queues": [QUEUES]}]}))
    with ServiceProcess(directory, "--config", directory / "queues.yaml") as service:
        client = service.create_client()
        empty_position = client.whoami() and client.position

        def submit_application(id, queue, *requests, **fields):
            client.submit({"id": id, "queue": queue, "requests": requests, **fields})

        def wait_for_allocations(application, count):
            filters = {"application": application, "state": "allocated"}
            wait_until(lambda: len([*client.containers(**filters)]) == count)

        client.register_node(
            {"id": "n1", "capacity": {"cpu": 4, "gpu": 2}, "labels": {MARKUP: MARKUP}}
        )
        client.register_node({"id": "n2", "capacity": {"cpu": 4}})
        client.set_foreign("n1", MARKUP, {"gpu": 1})
        one_cpu = {"resources": {"cpu": 1}}
        markup_fields = {"name": MARKUP, "user": MARKUP, "tags": {MARKUP: MARKUP}}
        master = {**one_cpu, "id": "driver", "master": True}
        submit_application(
            "training", "batch", master, {**one_cpu, "count": 5, "requeue": False}, **markup_fields
        )
        wait_for_allocations("training", 6)
        pre_preemption_position = client.position
        submit_application("site", "web", {**one_cpu, "count": 4}, user="ada")
        wait_for_allocations("site", 4)
        submit_application("large", "web", {"id": "wide", "resources": {"cpu": 3, "gpu": 1}})
        wait_until(lambda: client.container("wide").state == "reserved")
        yield SampleCluster(service, empty_position, pre_preemption_position)


@pytest.fixture
def open_tab(browser, start_service):
    """Open isolated tabs, and assert that none logs an error or sends a request to another host.

    It depends on `start_service` so that the tabs are closed before their services stop.
    """
    tabs = []

    def open_new_tab(service, fragment=None, **options):
        tabs.append(DashboardTab(browser.new_page(locale="en-US", **options), service.url))
        tabs[-1].page.goto(f"{service.url}/#{fragment or f'token={service.token}'}")
        return tabs[-1]

    yield open_new_tab
    for tab in tabs:
        tab.page.close()
    assert [error for tab in tabs for error in tab.errors] == []


@pytest.fixture(scope="module")
def shared_tab(browser, sample_cluster):
    tab = DashboardTab(browser.new_page(locale="en-US"), sample_cluster.service.url)
    tab.page.goto(f"{tab.url}/#token={sample_cluster.service.token}")
    return tab.wait_until_loaded()


@pytest.fixture
def tab(shared_tab):
    """The admin's shared tab, on the live overview. Opening a tab costs more than most tests do."""
    shared_tab.errors.clear()
    yield shared_tab.open_view("overview")
    # At a past position, the tab sends no refresh requests while other tests run.
    shared_tab.open_view("events?at=1")
    shared_tab.main.focus()
    assert shared_tab.errors == []
