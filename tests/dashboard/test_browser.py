"""The dashboard in Chromium, against real services."""

import csv
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect

from clew.events.public_events import EVENT_TYPES
from tests.dashboard.page_object import MARKUP
from tests.support.agent import AgentProcess, make_shell_request, run_to_completion
from tests.support.service import wait_until
from tests.support.unavailable_nodes import add_unavailable_nodes

VIEWS = {
    "overview": "8 of 8",
    "queues": "6 guaranteed",
    "nodes": "2 nodes",
    "nodes/n1": "Foreign allocations",
    "applications": "training",
    "applications/training": "Explanation of training",
    "events": "container.preempted",
    "usage": "CPU-hours",
}


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (375, "dark")])
def test_every_view_fits_the_screen_and_shows_markup_as_text(
    open_tab, sample_cluster, width, scheme
):
    screen = {"width": width, "height": 800}
    tab = open_tab(sample_cluster.service, viewport=screen, color_scheme=scheme).wait_until_loaded()
    expect(tab.page.locator("html")).to_have_attribute("data-theme", scheme)

    for view, text in VIEWS.items():
        tab.open_view(view)
        expect(tab.main).to_contain_text(text)
        if view not in ("overview", "queues"):
            expect(tab.main).to_contain_text(MARKUP)
        assert tab.main.locator("img, .problem").count() == 0, view
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= width, view


def test_every_view_has_an_empty_state(tab, sample_cluster):
    for view, text in {
        "overview": "No nodes yet",
        "queues": "batch",
        "nodes": "clew agent",
        "nodes/n1": "no such node",
        "applications": "Nothing has finished yet",
        "applications/training": "not been submitted yet",
        "events": "service.started",
        "usage": "No usage",
        "nonsense": "no such page",
    }.items():
        tab.open_view(f"{view}?at={sample_cluster.empty_position}")
        expect(tab.main).to_contain_text(text)
        assert "training" not in tab.main.inner_text() or "training" in view
        assert tab.main.locator(".problem").count() == 0, view


def test_slider_selects_a_position_that_persists_across_views(tab, sample_cluster):
    page = tab.page
    expect(tab.get_card("CPU")).to_contain_text("8 of 8")

    page.get_by_role("slider").fill(str(sample_cluster.pre_preemption_position))
    expect(tab.get_card("CPU")).to_contain_text("6 of 8")
    expect(page.get_by_role("status")).to_have_text("Past")

    page.get_by_role("link", name="Applications").first.click()
    expect(page).to_have_url(
        f"{tab.url}/#/applications?at={sample_cluster.pre_preemption_position}"
    )
    expect(tab.get_card("Live")).to_contain_text("training")
    expect(tab.get_card("Live")).not_to_contain_text("site")

    page.keyboard.press("]")
    expect(page.locator("#caption")).to_contain_text("ada submitted site")
    page.reload()
    expect(tab.get_card("Live")).to_contain_text("site")
    expect(tab.get_card("Live")).not_to_contain_text("large")

    page.keyboard.press("l")
    expect(tab.get_card("Live")).to_contain_text("large")
    expect(page.get_by_role("status")).to_have_text("Live")


def test_slider_event_time_input_and_chart_each_select_a_position(tab):
    page, past_url = tab.page, re.compile(r"\?at=\d+(&|$)")
    track = page.get_by_role("slider").bounding_box()
    page.mouse.move(track["x"] + track["width"] - 5, track["y"] + track["height"] / 2)
    page.mouse.down()
    page.mouse.move(track["x"], track["y"], steps=5)
    page.mouse.up()
    expect(tab.main).to_contain_text("No nodes yet")

    tab.open_view("events?type=container.preempted")
    tab.get_row("preempted").locator(".position-link").click()
    expect(page.locator("#caption")).to_contain_text("was preempted")
    expect(page).to_have_url(past_url)

    tab.open_view("overview")
    tab.main.locator(".u-over").first.hover()
    expect(tab.main.locator(".tooltip").first).to_contain_text("Capacity: 8")
    tab.main.locator(".u-over").first.click()
    expect(page).to_have_url(past_url)

    page.get_by_label("Go to a time").fill("2001-01-01T00:00")
    expect(page).to_have_url(f"{tab.url}/#/overview?at=1")


def test_chart_updates_while_timeline_request_is_pending(open_tab, start_service):
    service = start_service()
    service.create_client().register_node({"id": "n1", "capacity": {"cpu": 1}})
    tab = open_tab(service).wait_until_loaded()
    # A request that gets no response simulates a slow history query.
    tab.page.route("**/v1/timeline*", lambda route: None)
    service.create_client().register_node({"id": "n2", "capacity": {"cpu": 6}})

    def shows_new_capacity():
        plot = tab.main.locator(".u-over").first
        for inset in (40, 1):
            plot.hover(position={"x": plot.bounding_box()["width"] - inset, "y": 20})
        return "Capacity: 7" in tab.main.locator(".tooltip").first.inner_text()

    wait_until(shows_new_capacity)
    tab.page.unroute_all(behavior="ignoreErrors")


def test_heatmap_opens_node_by_keyboard(tab):
    tab.page.keyboard.press("3")
    expect(tab.main).to_contain_text("1 reserved")
    tab.main.locator("canvas").focus()
    tab.page.keyboard.press("ArrowRight")
    expect(tab.main.locator(".tooltip")).to_contain_text("n2")
    tab.page.keyboard.press("ArrowLeft")
    tab.page.keyboard.press("Enter")

    expect(tab.get_card("Reserved for")).to_contain_text("wide")
    expect(tab.get_card("Foreign allocations")).to_contain_text(MARKUP)
    expect(tab.main.locator(".devices .tile")).to_have_count(2)


def test_application_search_and_preemption_explanation(tab, sample_cluster):
    for query in ("", f"?at={sample_cluster.pre_preemption_position + 1}"):
        tab.open_view(f"applications{query}")
        tab.page.get_by_label("Id or name").fill("ONERROR")
        expect(tab.get_card("Live").locator("tbody tr")).to_have_count(1)
    tab.open_view("applications/training")

    victims = tab.main.locator(".attempt").filter(has_text="preempted")
    expect(victims).to_have_count(2)
    victims.first.get_by_role("link").first.click()
    expect(tab.get_card("Explanation of")).to_contain_text("to free resources for")


def test_usage_is_saved_as_csv(tab):
    tab.open_view("usage?by=queue")
    expect(tab.get_row("root.batch")).to_be_visible()
    with tab.page.expect_download() as saved:
        tab.page.get_by_role("button", name="Download CSV").click()

    lines = saved.value.path().read_text().splitlines()
    assert [row[0] for row in csv.reader(lines)] == ["queue", "root.batch", "root.web"]


def test_ticket_is_single_use_and_token_appears_in_no_url(open_tab, sample_cluster):
    service = sample_cluster.service
    token = service.create_token("guest")
    printed = service.run_cli("dashboard", "--no-browser", CLEW_TOKEN=token).stdout
    fragment = re.search(r"#(ticket=\S+)", printed)[1]

    tab = open_tab(service, fragment).wait_until_loaded()
    assert tab.page.url == f"{tab.url}/#/overview"
    assert token not in printed + "".join(tab.requests)
    # The guest may not cancel another user's application.
    expect(tab.open_view("applications/site").main.get_by_role("button")).to_have_count(0)

    second_tab = open_tab(service, fragment)
    expect(second_tab.main).to_contain_text("has been used")
    second_tab.ignore_load_errors("404")


def test_shared_link_prompts_for_token_and_revocation_signs_out(open_tab, sample_cluster):
    admin = sample_cluster.service.create_client()
    issued = admin.create_token("guest", role="auditor")
    tab = open_tab(sample_cluster.service, f"/queues?at={sample_cluster.pre_preemption_position}")
    tab.page.get_by_label("Or paste a token").fill(issued.token)
    tab.page.keyboard.press("Enter")
    expect(tab.get_row("batch")).to_contain_text("2 guaranteed · 7 max")

    admin.revoke_token(issued.id)
    tab.page.keyboard.press("l")
    expect(tab.main).to_contain_text("revoked")
    assert tab.page.evaluate("localStorage.length") == 0
    # A request that is still in flight would log its 401 later.
    tab.page.close()
    tab.ignore_load_errors("401")


def test_read_only_service_shows_views_without_write_buttons(
    open_tab, sample_cluster, start_service
):
    tab = open_tab(
        start_service("--read-only", data=sample_cluster.service.data)
    ).wait_until_loaded()

    expect(tab.page.get_by_role("status")).to_have_text("Read-only")
    for view, text in VIEWS.items():
        expect(tab.open_view(view).main).to_contain_text(text)
    expect(tab.open_view("applications/site").main.get_by_role("button")).to_have_count(0)


def test_running_job_is_shown_across_restart_and_can_be_cancelled(open_tab, start_service):
    service = start_service("--local-node")
    client, tab = service.create_client(), open_tab(service).wait_until_loaded()
    page = tab.page
    tab.open_view("applications")
    script = 'seq 1000000; echo "$0"; sleep 120'
    job = {"resources": {"cpu": 0.1}, "command": ["sh", "-c", script, MARKUP]}
    client.submit({"id": "job", "requests": [job]})
    page.get_by_role("link", name="job", exact=True).click()
    expect(tab.get_card("Output of")).to_contain_text(MARKUP)
    expect(tab.get_card("Output of")).to_contain_text("Only the end is shown")
    assert tab.errors == []

    service.kill()
    expect(page.get_by_role("status")).to_have_text("Unavailable")
    expect(tab.get_card("Output of")).to_contain_text(MARKUP)
    service.start()
    expect(page.get_by_role("status")).to_have_text("Live")
    tab.ignore_load_errors("net::ERR_", "503")

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    assert client.application("job").state == "cancelled"
    expect(tab.open_view("events?type=service.started").main.locator("tbody tr")).to_have_count(2)


def test_removed_output_is_distinguished_from_empty_output(open_tab, service):
    client = service.create_client()
    with closing(AgentProcess(service, "n1", "--resources", "cpu=1")) as agent:
        agent.start()
        run_to_completion(client, make_shell_request("true"), id="silent")
        container = run_to_completion(client, make_shell_request("echo hello"), id="removed")
        shutil.rmtree(agent.data / "output" / container.id)
        tab = open_tab(service).wait_until_loaded()

        for application, expected_note in {
            "removed": "Its output has been removed from its node.",
            "silent": "It wrote nothing.",
        }.items():
            tab.open_view(f"applications/{application}")
            expect(tab.get_card("Output of").locator(".note")).to_have_text(expected_note)


def test_every_event_type_has_a_description(tab):
    types = tab.page.evaluate("""async () => {
        const url = new URL("event-messages.js", document.querySelector("[type=module]").src);
        return (await import(url)).EVENT_TYPES;
    }""")
    assert sorted(types) == sorted(EVENT_TYPES)


def test_pause_has_a_banner_until_it_is_resumed(open_tab, service):
    user_tab = open_tab(service, f"token={service.create_token('ann')}").wait_until_loaded()
    service.restart_on(service.create_backup())
    tabs = [open_tab(service), user_tab]
    for tab in tabs:
        expect(tab.page.get_by_role("status")).to_have_text("Paused")
        expect(tab.page.locator("#banner")).to_contain_text("clew resume")

    service.create_client().resume()

    for tab in tabs:
        expect(tab.page.get_by_role("status")).to_have_text("Live")
        expect(tab.page.locator("#banner")).to_be_hidden()
    # The browser logs each request that failed.
    user_tab.errors.clear()


def test_disconnected_and_failing_nodes_are_shown(open_tab, service):
    position = add_unavailable_nodes(service)
    tab = open_tab(service).wait_until_loaded()

    for view, text in {
        "overview": "1 disconnected · 1 with a problem",
        "nodes": "1 disconnected · 1 with a problem",
        "nodes/away": "disconnected",
        "nodes/full": "disk full",
    }.items():
        expect(tab.open_view(f"{view}?at={position}").main).to_contain_text(text)
