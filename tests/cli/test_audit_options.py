"""usage, history, events, explain and simulate reject ambiguous and mistyped options."""

import pytest

SWF_ROW = "{} 0 0 {} {} -1 -1 {} {} -1 1 1 1 1 1 1 -1 -1\n"


@pytest.fixture
def trace(tmp_path):
    """Job 1 exceeds its time limit, job 2 used twice its request, and job 3 is too large."""
    path = tmp_path / "trace.swf"
    rows = [(1, 7200, 2, 2, 3600), (2, 3600, 4, 2, 3600), (3, 3600, 10, 9, 3600)]
    path.write_text("; MaxProcs: 8\n" + "".join(SWF_ROW.format(*row) for row in rows))
    return path


@pytest.mark.parametrize(
    "command",
    [
        "usage --since",
        "usage --csv --until",
        "history apps --since",
        "history containers --until",
        "history config --since",
        "history gpu n1 0 --at",
        "explain some-id --at",
        "explain --queue default --since",
    ],
)
@pytest.mark.parametrize(("text", "date"), [("2026", "2026-01-01"), ("20270131", "2027-01-31")])
def test_number_that_is_also_a_date_is_rejected(invoke, command, text, date):
    error = invoke(*command.split(), text, status=1).stderr
    assert f"{command.split()[-1]}: '{text}' is ambiguous: write {date} " in error
    assert f"position:{text}" in error


def test_position_prefix_selects_the_same_events_as_a_bare_number(invoke):
    expected = invoke("events", "--since", "2", "--until", "3").stdout
    assert expected.split()[0] == "2"
    assert invoke("events", "--since", "position:2", "--until", "position:3").stdout == expected


def test_events_parses_a_year_as_a_position_with_a_warning(invoke):
    assert "for the date write 2026-01-01" in invoke("events", "--since", "2026").stderr


@pytest.mark.parametrize("command", ["events", "history apps", "history config", "usage"])
def test_reversed_period_is_rejected(invoke, command):
    error = invoke(*command.split(), "--since", "1h", "--until", "2h", status=1).stderr
    assert error.startswith("clew: --until: ")


@pytest.mark.parametrize(
    "command",
    ["usage", "usage --csv", "usage --json", "explain", "events", "events -f", "history apps"],
)
def test_queue_that_never_existed_is_an_error(invoke, command):
    result = invoke(*command.split(), "--queue", "defualt", status=1)
    assert (result.stdout, "did you mean default?" in result.stderr) == ("", True)


@pytest.mark.parametrize("queue", ["root", "default", "root.Default"])
def test_idle_queue_has_an_empty_usage_report(invoke, queue):
    assert invoke("usage", "--queue", queue).stdout.startswith("Nothing was allocated")


@pytest.mark.parametrize("tag", ["a=1,b=2", "a==1", "a!=1"])
def test_selector_syntax_is_not_read_as_one_tag(invoke, tag):
    assert "--tag" in invoke("history", "apps", "--tag", tag, status=2).stderr


def test_fractional_guarantee_is_shown_in_units(invoke):
    invoke("node", "add", "n1", "--resources", "cpu=7,memory=31.2Ti")
    queues = "[{name: default, submitacl: '*', resources: {guaranteed: 30%}}]"
    invoke("config", "apply", "-", stdin=f"partitions: [{{queues: {queues}}}]")
    assert "cpu=2.1 memory=9.36Ti" in invoke("queues").stdout


def test_simulation_counts_truncated_and_resized_jobs(invoke, trace):
    report = invoke("simulate", trace, "--json").json
    assert (report["placed"], report["truncated"], report["resized"]) == (2, 1, 1)
    assert (report["cpu_hours"], report["recorded_cpu_hours"]) == (2 + 2, 4 + 4 + 10)
    assert "4.0 simulated, 18.0 recorded" in invoke("simulate", trace).stdout


def test_simulation_rejects_a_queue_that_does_not_exist(invoke, trace):
    error = invoke("simulate", trace, "--queue", "typo", status=1).stderr
    assert error.startswith("clew: --queue: every job was rejected")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- {id: n1, capacity: {cpus: 8}}", "write 'cpu'"),
        ("- {id: n1, capacity: {cpu: 8}, partition: typo}", "--nodes: the queue file has no"),
        ("sn,cpu_milli,memory_mib,gpu,modle\nn1,1,1,1,V100", "did you mean model?"),
    ],
)
def test_simulation_rejects_a_typo_in_the_node_list(invoke, trace, tmp_path, text, expected):
    nodes = tmp_path / "nodes"
    nodes.write_text(text)
    assert expected in invoke("simulate", trace, "--nodes", nodes, status=1).stderr


def test_period_after_the_end_of_the_log_is_reported(invoke):
    assert "the log ends at position" in invoke("events", "--after", "999999").stderr
    assert "outside the log's time range" in invoke("usage", "--since", "2099-01-01").stdout
    assert invoke("events", "--after", "1").stderr == ""


def test_retry_for_takes_a_duration(invoke):
    invoke("usage", "--retry-for", "1m")
    assert "'1:30' is ambiguous" in invoke("usage", "--retry-for", "1:30", status=2).stderr


def test_explain_distinguishes_a_later_id_from_an_unknown_one(invoke):
    invoke("submit", "-", stdin="{id: train, requests: [{resources: {cpu: 1}}]}")
    error = invoke("explain", "train", "--at", "position:1", status=1).stderr
    assert error.startswith("clew: --at: application train did not exist by then")
    assert "did you mean train?" in invoke("explain", "trian", status=1).stderr
