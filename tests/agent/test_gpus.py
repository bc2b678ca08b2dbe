"""GPU discovery, and exclusive assignment of GPUs to containers."""

import pytest

from clew.service.agent.gpus import Gpu, GpuMap, NoFreeGpuError, find_gpus
from tests.support.agent import (
    make_shell_request,
    make_wait_script,
    read_output,
    run_to_completion,
    submit_requests,
)
from tests.support.service import wait_until

FOUR_GPUS = "printf '0, GPU-aa\\n1, GPU-bb\\n2, GPU-cc\\n3, GPU-dd\\n'"
DRIVER_FAILURE = "echo cannot communicate with the driver; exit 9"


@pytest.mark.parametrize(
    ("script", "visible", "declared_count", "expected", "warning"),
    [
        (FOUR_GPUS, None, None, "0,1,2,3", ""),
        (FOUR_GPUS, None, 2, "0,1", ""),
        (FOUR_GPUS, None, 5, "0,1,2,3", "nvidia-smi lists only 4"),
        (FOUR_GPUS, "1, 3", None, "1,3", ""),
        (FOUR_GPUS, "1,2,3", 4, "1,2,3", "leaves only 3"),
        (FOUR_GPUS, "1,1,GPU-b,GPU-c", None, "1,GPU-c", ""),
        (FOUR_GPUS, "1,7,2", None, "1", "'7' is no GPU"),
        (FOUR_GPUS, "", None, "", ""),
        (DRIVER_FAILURE, "4,5", 2, "4,5", "status 9: cannot communicate"),
        (DRIVER_FAILURE, "4,5", None, "", "status 9"),
        (None, "4,5", 2, "4,5", ""),
        (None, None, 2, "0,1", ""),
    ],
)
def test_find_gpus_returns_each_visible_gpu_once(
    tmp_path, monkeypatch, caplog, script, visible, declared_count, expected, warning
):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert ",".join(gpu.name for gpu in find_gpus(declared_count)) == expected
    assert warning in caplog.text if warning else not caplog.text


def test_allocated_gpu_is_recognized_by_uuid_after_renumbering(tmp_path):
    before = [Gpu("0", "GPU-a"), Gpu("1", "GPU-b"), Gpu("2", "GPU-c")]
    assert GpuMap(tmp_path, before).assign_gpus([2], allocated_indexes=[]) == ["2"]

    gpu_map = GpuMap(tmp_path, [Gpu("0", "GPU-b"), Gpu("1", "GPU-c")])

    assert gpu_map.assign_gpus([1], allocated_indexes=[2]) == ["0"]
    with pytest.raises(NoFreeGpuError):
        gpu_map.assign_gpus([0], allocated_indexes=[1, 2])
    assert gpu_map.assign_gpus([0, 1], allocated_indexes=[]) == ["0", "1"]


def test_restart_with_other_visible_devices_does_not_share_an_allocated_gpu(
    service, start_agent, tmp_path
):
    agent, client = start_agent(service, "n1"), service.create_client()

    def restart_agent(visible, count):
        agent.kill()
        agent.variables |= {"CUDA_VISIBLE_DEVICES": visible}
        agent.arguments += ["--resources", f"gpu={count}"]
        agent.start()
        del agent.arguments[-2:]

    restart_agent("2,3", 2)
    script = "echo $CUDA_VISIBLE_DEVICES"
    request = make_shell_request(
        f"{script}; {make_wait_script(tmp_path / 'exit')}", resources={"gpu": 1}
    )
    (id,) = submit_requests(client, request).containers
    assert wait_until(lambda: read_output(client, id)) == "2\n"

    restart_agent("1,2,3", 3)

    other = run_to_completion(client, make_shell_request(script, resources={"gpu": 2}))
    assert sorted(read_output(client, other.id).strip().split(",")) == ["1", "3"]
