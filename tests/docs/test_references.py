"""Checks the manual's commands, options, routes, paths and links against the code."""

import importlib
import re
import tomllib
from functools import cache
from operator import attrgetter
from typing import get_args
from urllib.parse import parse_qs

import msgspec
import pytest

from clew.events.event_types import Event
from clew.projections.state.workloads import ContainerState
from clew.service import client
from clew.service.cli.app import COMMANDS, app, load_command
from clew.service.wire.admission_limits import Limits
from tests.docs.manual import PAGES, ROOT

EVERY_PAGE = pytest.mark.parametrize("page", PAGES.values(), ids=repr)
EVENTS = {event.__struct_config__.tag for event in get_args(Event)}
ROUTE = re.compile(r"(?:([A-Z]+) )?(/(?:v1/|health|metrics|openapi)[^?…]*)\??([^…]*)")


@cache
def get_options(name):
    command = load_command(name) if name else app
    visible = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
    return {"--help", *(o for p in visible for o in (*p.opts, *p.secondary_opts))}


def find_command(text):
    return next((name for name in COMMANDS if re.match(rf"(clew )?{name}( |$)", text)), None)


def find_flags(text):
    return set(re.findall(r"(?<![^ \[])--?[a-z][a-z-]*", text.partition(" -- ")[0]))


def find_project_files(pattern):
    """Return the source paths that match `pattern`, outside virtual environments."""
    directories = (
        "benchmarks",
        "events",
        "examples",
        "migrations",
        "projections",
        "service",
        "tests",
    )
    return [path for directory in directories for path in (ROOT / directory).rglob(pattern)]


@pytest.fixture(scope="module")
def routes(shared_service):
    """The query parameters of each method and path."""
    paths = shared_service.send_request("GET", "/openapi.json").json["paths"]
    return {
        (method.upper(), path): {parameter["name"] for parameter in operation.get("parameters", ())}
        for path, operations in paths.items()
        for method, operation in operations.items()
    }


@EVERY_PAGE
def test_link_targets_exist(page):
    for link in page.links:
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.path.parent / path if path else page.path
            assert target.exists(), link
            assert not anchor or anchor in PAGES[target.name].anchors, link


def test_readme_links_to_every_page():
    linked = {link.removeprefix("docs/") for link in PAGES["README.md"].links}
    assert PAGES.keys() - linked == {"README.md"}


@EVERY_PAGE
def test_commands_and_their_options_exist(page):
    named = {"", *filter(None, map(find_command, page.code_spans + page.commands))}
    for code in page.code_spans:
        if name := find_command(code):
            assert find_flags(code) <= get_options(name), code
        elif code.startswith("-"):
            # An option without a command must belong to a command that the page names.
            assert find_flags(code) <= set().union(*map(get_options, named)), code
        else:
            assert not re.match(r"clew [a-z]", code), code


def test_the_options_in_the_units_exist():
    for unit in (ROOT / "examples/systemd").iterdir():
        [command] = re.findall(r"ExecStart=\S+/(.*)", unit.read_text().replace("\\\n", ""))
        assert find_flags(command) <= get_options(find_command(command))


@pytest.mark.parametrize(
    ("command", "page"),
    [
        ("serve", "service.md"),
        ("agent", "deployment.md"),
        ("run", "running-work.md"),
        ("kubernetes", "kubernetes.md"),
        ("simulate", "simulation.md"),
    ],
)
def test_option_table_is_complete(command, page):
    listed = get_options("status").union(*map(find_flags, PAGES[page].code_spans))
    listed |= {option.replace("--no-", "--") for option in listed}
    assert {option for option in get_options(command) - listed if option.startswith("--")} == set()


def test_every_command_is_listed():
    assert COMMANDS.keys() - set(map(find_command, PAGES["cli.md"].code_spans)) == set()


@EVERY_PAGE
def test_make_targets_and_benchmarks_exist(page):
    for text in page.code_spans + page.commands:
        if target := re.match(r"make (\w+)", text):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text(), text
        if benchmark := re.search(r"(?:bench ARGS=[\"']?|-m benchmarks[ .])([a-z_]+)", text):
            assert (ROOT / f"benchmarks/{benchmark[1]}.py").exists(), text


@EVERY_PAGE
def test_project_paths_exist(page):
    external_paths = {"traces/", "configs/", "cases/", "Y/"}
    for code in set(page.code_spans) - external_paths:
        if re.fullmatch(r"[\w/]+(/|\.py|\.js)", code) and not code.startswith("/"):
            assert (ROOT / code).exists() or find_project_files(code.rstrip("/")), code


def test_functions_in_architecture_walkthrough_exist():
    rows = re.findall(r"(?m)^\| `([\w/]+)\.py` \| (.*?) \|", PAGES["architecture.md"].text)

    assert rows
    for path, names in rows:
        module = importlib.import_module(f"clew.{path.replace('/', '.')}")
        for name in re.findall(r"`([\w.]+)`", names):
            assert callable(attrgetter(name)(module)), name


def test_variables_fields_and_event_types_exist():
    sources = [*find_project_files("*.py"), ROOT / "docs/scenario.schema.json"]
    identifiers = set(re.findall(r"\w+", " ".join(f"{p.stem} {p.read_text()}" for p in sources)))
    for page in PAGES.values():
        names = {
            code for code in page.code_spans if re.fullmatch(r"(?!clew_|XDG_)[A-Za-z]+_\w+", code)
        }
        events = {
            code for code in page.code_spans if re.fullmatch(r"(container|node)\.[a-z_]+", code)
        }
        assert (names - identifiers, events - EVENTS) == (set(), set()), page


@pytest.mark.parametrize("spec", [client.ApplicationSpec, client.RequestSpec, client.NodeSpec])
def test_every_field_of_a_submission_or_a_node_is_listed(spec):
    assert set(spec.__struct_encode_fields__) - set(PAGES["api.md"].code_spans) == set()


def test_documented_routes_match_openapi(routes):
    documented_paths = set()
    for code in (code for page in PAGES.values() for code in page.code_spans):
        if named := ROUTE.fullmatch(code):
            method, path, query = named.groups()
            matching = [key for key in routes if key[1] == path and method in (None, key[0])]
            assert matching, code
            assert parse_qs(query, True).keys() <= set().union(*map(routes.get, matching)), code
            documented_paths.add(path)

    assert {path for _, path in routes} == documented_paths


def test_documented_methods_match_client():
    table = PAGES["api.md"].text.partition("| Subject | Methods |")[2].partition("\n\n")[0]
    methods = {name for name in dir(client.Client) if not name.startswith("_")}

    assert set(re.findall(r"`(\w+)`", table)) == methods
    assert {name for name in client.__all__ if name not in PAGES["api.md"].text} == set()


def test_documented_limits_match_defaults():
    rows = re.findall(r"(?m)^\| `(\w+)` \| ([\d,]+)( MiB)? \|", PAGES["limits.md"].text)
    listed = {name: int(n.replace(",", "")) * (2**20 if unit else 1) for name, n, unit in rows}

    assert listed == msgspec.structs.asdict(Limits())


def test_every_other_event_type_is_listed():
    other_events = {event for event in EVENTS if not event.startswith("container.")}
    assert other_events - set(PAGES["api.md"].code_spans) == set()


def test_diagram_has_every_state_and_transition_event():
    [diagram] = [b for page in PAGES.values() for b in page.blocks if b.info == "mermaid"]
    arrows = re.findall(r"--> (\w+): (\w+)", diagram.content)
    events_without_transition = {"container.resized"}

    assert {state for state, _ in arrows} == set(get_args(ContainerState))
    assert {f"container.{event}" for _, event in arrows} | events_without_transition == {
        event for event in EVENTS if event.startswith("container.")
    }


def test_the_changelog_has_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\n## {version}\n" in PAGES["CHANGELOG.md"].text
