import gzip
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clew.service.simulation.traces.reader import read_nodes, read_trace
from clew.service.simulation.traces.workload import TraceJob, TraceWorkload
from clew.service.wire.errors import InvalidError
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.config.files import PROJECT_ROOT, mutate_text

BATCH = PROJECT_ROOT / "examples/traces/batch.swf"
PODS = PROJECT_ROOT / "examples/traces/gpu-pods.csv"
NODES = PROJECT_ROOT / "examples/traces/gpu-nodes.csv"


def build_swf(*rows):
    return "; MaxProcs: 10\n" + "\n".join(rows)


def build_row(number=1, submit=0, run=5, allocated=2, requested=-1, status=1):
    return f"{number} {submit} -1 {run} {allocated} 1.5 -1 {requested} 60 -1 {status}" + " -1" * 7


@pytest.fixture(scope="module")
def save_trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def write_trace(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_trace


def test_the_example_log():
    workload = read_trace(BATCH)
    assert workload.nodes == [NodeSpec("node-1", {"cpu": 64})]
    assert (len(workload.jobs), workload.skipped) == (199, {"no run time": 1})
    assert workload.start == datetime(2026, 1, 5, tzinfo=UTC)
    requests = [RequestSpec({"cpu": 8}, max_runtime=28800)]
    spec = ApplicationSpec("job-1", user="user-3", groups=("group-1",), requests=requests)
    assert workload.jobs[0] == TraceJob(313, 4131, spec)


def test_jobs_are_sorted_stably_and_use_requested_processors(save_trace):
    jobs = read_trace(
        save_trace(
            build_swf(build_row(3, submit=9), build_row(2, requested=4), build_row(1, run=0))
        )
    ).jobs
    assert [(job.spec.id, job.spec.requests[0].resources["cpu"]) for job in jobs] == [
        ("job-2", 4),
        ("job-1", 2),
        ("job-3", 2),
    ]


def test_rows_that_cannot_be_jobs_are_counted_by_reason(save_trace):
    rows = (
        build_row(1, allocated=-1),
        build_row(2, allocated=11),
        build_row(3, submit=-1),
        build_row(3, status=2),
    )
    assert read_trace(save_trace(build_swf(*rows))).skipped == {
        "no processor count": 1,
        "more processors than the machine has": 1,
        "no submit time": 1,
        "part of a job that was swapped out": 1,
    }


def test_node_cpus_splits_the_machine_into_nodes_and_jobs_into_gangs(save_trace):
    workload = read_trace(
        save_trace(build_swf(build_row(1, allocated=9), build_row(2, allocated=4))), node_cpus=4
    )
    assert [node.capacity["cpu"] for node in workload.nodes] == [4, 4, 2]
    assert [
        [(request.count, request.resources["cpu"], request.gang) for request in job.spec.requests]
        for job in workload.jobs
    ] == [[(2, 4, "job"), (1, 1, "job")], [(1, 4, None)]]


def test_without_departures_nothing_ends_or_is_skipped():
    for workload in read_trace(BATCH, departures=False), read_trace(PODS, NODES, departures=False):
        ends = {(job.runtime, job.spec.requests[0].max_runtime) for job in workload.jobs}
        assert (ends, workload.skipped) == ({(None, None)}, {})


def test_the_example_pods():
    workload = read_trace(PODS, NODES)
    assert workload.skipped == {"never scheduled, so no run time": 1}
    assert workload.nodes[:2] == [
        NodeSpec("cpu-1", {"cpu": 32, "memory": 2**37}),
        NodeSpec("t4-1", {"cpu": 32, "gpu": 2, "memory": 2**37}, {"gpu.model": "T4"}),
    ]
    notebook, train, prepare = workload.jobs[:3]
    assert (notebook.spec.id, notebook.submit_time, notebook.runtime) == ("notebook-01", 0, 2207)
    assert notebook.spec.requests[0].resources == {"cpu": 2.5, "gpu": 0.25, "memory": 2**33}
    assert train.spec.requests[0].node_selector == {"gpu.model": ["A100", "V100"]}
    assert prepare.spec.requests == [RequestSpec({"cpu": 8, "memory": 2**34})]


@pytest.mark.parametrize("path", [BATCH, PODS], ids=["swf", "pods"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace(",", "\t").replace(" ", "\t"),
    ],
    ids=["gzip", "windows", "blank lines", "tabs"],
)
def test_compression_and_whitespace_do_not_change_the_workload(save_trace, path, resave):
    assert read_trace(save_trace(resave(path.read_text())), NODES) == read_trace(path, NODES)


def test_a_pod_list_from_a_spreadsheet(save_trace):
    header, _, rows = PODS.read_text().replace(",,", ",nan,").partition("\n")
    text = f"Pods in May,,\n\n{header.upper()}\n{rows},,,\n".replace(",", ";")
    assert read_trace(save_trace(text), NODES) == read_trace(PODS, NODES)


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        (BATCH, " 4131 ", " long ", "line 7: run time: 'long' is not a plain number"),
        (BATCH, " 4131 ", " -5 ", "line 7: run time: -5 is not between"),
        (BATCH, " 4131 ", " 1e99 ", "line 7: run time: 1e99 is not between"),
        (BATCH, " 4131 ", " ", "line 7: think time: a row of Standard Workload Format is 18"),
        (BATCH, "   2    1690", "1 1690", "line 8: job number: job-1 is already on line 7"),
        (BATCH, "MaxProcs: 64", "MaxProcs: many", "line 5: MaxProcs: 'many'"),
        (PODS, ",2500,", ",-1,", "line 2: cpu_milli: -1 is not between"),
        (PODS, ",2500,", ",2.500,", "line 2: cpu_milli: 2.500 is ambiguous"),
        (PODS, ",2500,", ",2,500,", "line 2: column 12: the row is longer"),
        (PODS, ",4,1000,", ",4,500,", "line 3: gpu_milli: must be 1000"),
        (PODS, ",2216,", ",1,", "line 2: deletion_time: 1 is before the pod starts"),
        (PODS, "train-02", "train 02", "line 3: name: 'train 02' is not"),
        (PODS, ",2500,", ",nan,", "line 2: cpu_milli: the value is missing"),
        (PODS, "train-02", "Total", "line 3: column 1: this looks like a row of totals"),
        (PODS, "num_gpu", "gpus", "line 1: num_gpu: the header lacks this column"),
    ],
    ids=lambda value: "",
)
def test_a_malformed_row_is_named_by_file_line_and_field(save_trace, path, old, new, message):
    trace = save_trace(path.read_text().replace(old, new, 1))
    with pytest.raises(InvalidError) as caught:
        read_trace(trace, NODES if path == PODS else None)
    assert caught.value.detail.startswith(f"{trace}, {message}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (build_row(), "no '; MaxProcs: N' header"),
        (build_swf(), "has no jobs"),
        (gzip.compress(build_swf(build_row()).encode())[:-9], "damaged gzip data"),
        (PODS.read_text(), "give --nodes"),
    ],
    ids=lambda value: "",
)
def test_incomplete_trace_is_rejected(save_trace, content, cause):
    with pytest.raises(InvalidError, match=cause):
        read_trace(save_trace(content))


def test_node_list_in_api_format(save_trace):
    first = "- {id: 1, capacity: {cpu: 4}, labels: {rack: 07}}\n"
    assert read_trace(BATCH, save_trace(first)).nodes == [NodeSpec("1", {"cpu": 4}, {"rack": "07"})]
    with pytest.raises(InvalidError, match=r"line 2: .*1 is already on line 1"):
        read_nodes(save_trace(first * 2))
    with pytest.raises(InvalidError, match=r"line 2: .*capacity\.cpu: '-1' is negative"):
        read_nodes(save_trace(first + "- {id: b, capacity: {cpu: -1}}"))


def mutate_first_lines(path):
    return mutate_text("\n".join(path.read_text().split("\n")[:9]))


@settings(max_examples=300)
@given(mutate_first_lines(BATCH) | mutate_first_lines(PODS) | st.binary())
def test_mutated_trace_is_rejected_or_gives_valid_requests(save_trace, content):
    trace = save_trace(content)
    try:
        workload = read_trace(trace, NODES if "cpu_milli" in str(content) else None)
    except InvalidError as error:
        assert error.detail.startswith(str(trace))
    else:
        assert msgspec.json.decode(msgspec.json.encode(workload), type=TraceWorkload) == workload


@pytest.mark.parametrize(
    ("trace", "nodes", "counts"),
    [
        ("KTH-SP2-1996-2.1-cln.swf", None, (1, 28_475, 1)),
        ("NASA-iPSC-1993-3.1-cln.swf.gz", None, (1, 18_239, 0)),
        ("openb_pod_list_default.csv", "openb_node_list_all_node.csv", (1523, 7255, 897)),
    ],
)
def test_public_traces(samples, trace, nodes, counts):
    workload = read_trace(samples / "traces" / trace, nodes and samples / "traces" / nodes)
    assert (len(workload.nodes), len(workload.jobs), sum(workload.skipped.values())) == counts
