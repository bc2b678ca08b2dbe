"""Runs each page's examples in order, and compares their output with the page."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.example_runner import ExampleRunner
from tests.docs.manual import PAGES, ROOT, File, Page
from tests.kubernetes.control_plane import PROGRAMS, ControlPlane, build_node
from tests.support.programs import require_program

# The prerequisites of each page's examples.
SETUP_COMMANDS = {
    "api.md": "clew serve",
    "cli.md": "clew serve",
    "dashboard.md": "clew serve",
    "queue-file.md": "clew serve",
    "storage.md": "clew serve",
    "running-work.md": "clew serve --local-node",
    # The runner's default CLEW_URL would override the address that `clew login` saves.
    "runbook.md": "export CLEW_URL=https://scheduler.example.org:7420",
    "migrating.md": """clew serve
kubectl create namespace yunikorn
kubectl create configmap yunikorn-configs -n yunikorn --from-file examples/queues.yaml""",
}
# These are never run. Tests here and in test_references.py check them statically.
SKIPPED_COMMANDS = {
    "sudo|systemctl|useradd|pip install": "they change the machine",
    "make bench": "it takes minutes, and measures time",
}
# Examples that no page runs, and the tests that use them instead.
USED_ELSEWHERE = {
    "examples/demo": "tests/dashboard/test_demo.py",
    "examples/systemd": "tests/docs/test_examples.py",
}
REQUIRED_PROGRAMS = ("curl", "kubectl", "make", "openssl", "prometheus", "sqlite3")


def get_runnable_steps(page):
    skipped_pattern = "|".join(SKIPPED_COMMANDS)
    return [s for s in page.steps if isinstance(s, File) or not re.search(skipped_pattern, s.text)]


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    """The kubeconfig text of a cluster with one node and a Job controller."""
    for program in (*PROGRAMS, "kube-controller-manager"):
        require_program(program)
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        path = plane.write_kubeconfig("admin", token=plane.token)
        plane.start_program(
            "kube-controller-manager",
            f"--kubeconfig={path}",
            "--controllers=job,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        plane.create_object(build_node("worker-1"))
        yield path.read_text().replace("certs/", f"{plane.directory}/certs/")


@pytest.mark.parametrize("page", [*filter(get_runnable_steps, PAGES.values())], ids=repr)
def test_examples_produce_documented_output(page, tmp_path, request):
    programs = {command.split()[0] for command in page.commands}
    for program in programs.intersection(REQUIRED_PROGRAMS):
        require_program(program)
    with ExampleRunner(tmp_path) as runner:
        if "kubectl" in programs:
            (tmp_path / ".kube").mkdir()
            (tmp_path / ".kube/config").write_text(request.getfixturevalue("kubeconfig"))
        if "postgresql://" in "".join(page.commands):
            database = request.getfixturevalue("postgres").create_database()
            runner.substitutions["postgresql://clew@db.example.org/clew"] = database
        for command in SETUP_COMMANDS.get(page.path.name, "").splitlines():
            runner.run_command(command)
        for step in get_runnable_steps(page):
            runner.run_step(step)


@pytest.mark.parametrize("page", PAGES.values(), ids=repr)
def test_every_listed_file_is_used_by_a_later_command(page):
    steps = get_runnable_steps(page)
    for number, step in enumerate(steps, 1):
        if isinstance(step, File):
            assert any(step.name in later_step.text.split() for later_step in steps[number:]), (
                step.name
            )


def test_every_example_is_used():
    text = " ".join(step.text for page in PAGES.values() for step in get_runnable_steps(page))
    used = {ROOT / path for path in [*re.findall(r"examples/[\w./-]+", text), *USED_ELSEWHERE]}
    files = [f for f in (ROOT / "examples").rglob("*.*") if "__pycache__" not in f.parts]

    assert [file for file in files if used.isdisjoint([file, *file.parents])] == []
    for directory, test in USED_ELSEWHERE.items():
        assert Path(directory).name in (ROOT / test).read_text()


def test_systemd_accepts_the_units(tmp_path):
    units = []
    for example in (ROOT / "examples/systemd").iterdir():
        units.append(tmp_path / example.name)
        units[-1].write_text(example.read_text().replace("/opt/clew", sys.prefix))

    result = subprocess.run(
        [require_program("systemd-analyze"), "verify", *units], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    # The unit itself says that systemd ignores this one before version 254.
    clew_warnings = [line for line in result.stderr.splitlines() if "clew" in line]
    assert [line for line in clew_warnings if "DelegateSubgroup" not in line] == []


def test_install_commands_create_files_that_units_reference():
    installed, units = set(), ""
    for command in PAGES["runbook.md"].commands:
        match shlex.split(command):
            case ["sudo", "install", *_, "-t", directory, first, second]:
                installed |= {os.path.join(directory, first), os.path.join(directory, second)}
            case ["sudo", "install", *_, target]:
                installed.add(target)
            case ["sudo", "cp", unit, _]:
                units += (ROOT / unit).read_text()
            case ["sudo", "systemctl", *_, name]:
                assert (ROOT / f"examples/systemd/{name}.service").read_text() in units

    assert set(re.findall(r"/etc/clew/[\w.]+", units)) == installed != set()


@pytest.mark.parametrize(
    ("block", "expected_error"),
    [
        ("```\nclew status\n```", "no test runs this block"),
        ("    clew status", "no test runs this block"),
        ("```python\nprint(1)\n```", "no test runs this block"),
        ("```sh\nfalse | cat\n```", "false"),
        ("```console\n$ echo one two\none … three\n```", "Expected:"),
    ],
)
def test_untested_or_incorrect_example_fails(block, expected_error, tmp_path):
    (tmp_path / "page.md").write_text(block)

    with ExampleRunner(tmp_path) as runner, pytest.raises(AssertionError, match=expected_error):
        runner.run_step(*Page(tmp_path / "page.md").steps)
