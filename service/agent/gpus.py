"""Finds the GPUs that the agent may use, and maps the service's device indexes to them."""

import logging
import os
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

logger = logging.getLogger("clew.agent")

DEVICES_FILE = "devices"

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader")
_QUERY_TIMEOUT = 30


class Gpu(Struct, frozen=True):
    # The value for CUDA_VISIBLE_DEVICES. An index may change with the hardware or the driver.
    name: str
    uuid: str | None = None

    def is_same_device(self, other: "Gpu") -> bool:
        return self.uuid == other.uuid if self.uuid and other.uuid else self.name == other.name


class NoFreeGpuError(Exception):
    """Every usable GPU is allocated to another container."""


def find_gpus(declared_count: int | None) -> list[Gpu]:
    """Return the GPUs to offer. `declared_count` is the `gpu` of `--resources`, if it has one."""
    if declared_count == 0:
        return []
    installed, visible = _query_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed is None and declared_count is None:
        return []
    if visible is not None:
        gpus = _select_visible(visible, installed)
        source = f"CUDA_VISIBLE_DEVICES={visible} leaves"
    elif installed is not None:
        gpus, source = installed, "nvidia-smi lists"
    else:
        return [Gpu(str(index)) for index in range(declared_count or 0)]
    if declared_count and declared_count > len(gpus):
        message = "--resources gives gpu=%d, but %s only %d: the node offers gpu=%d"
        logger.warning(message, declared_count, source, len(gpus), len(gpus))
    return gpus[:declared_count]


def _query_gpus() -> list[Gpu] | None:
    """Return the installed GPUs, or None if nvidia-smi is missing or fails."""
    try:
        result = subprocess.run(
            _QUERY,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_QUERY_TIMEOUT,
            check=False,
        )
    except FileNotFoundError:
        return None
    except (OSError, subprocess.SubprocessError) as error:
        failure = f"failed: {error}"
    else:
        if result.returncode == 0:
            rows = (line.partition(",") for line in result.stdout.splitlines())
            return [
                Gpu(index.strip(), uuid.strip() if "GPU-" in uuid else None)
                for index, _, uuid in rows
                if index.strip().isdigit()
            ]
        detail = " ".join((result.stdout + result.stderr).split())[:300]
        failure = f"exited with status {result.returncode}: {detail}".removesuffix(": ")
    logger.warning("nvidia-smi %s; the node offers only the GPUs that --resources gives", failure)
    return None


def _select_visible(visible: str, installed: list[Gpu] | None) -> list[Gpu]:
    """Parse CUDA_VISIBLE_DEVICES. Like CUDA, stop at the first entry that is not a GPU."""
    gpus: list[Gpu] = []
    for name in map(str.strip, visible.split(",")):
        if (gpu := _resolve_name(name, installed)) is None:
            if name not in ("", "-1"):
                message = "CUDA_VISIBLE_DEVICES: %r is no GPU, so it and what follows are ignored"
                logger.warning(message, name)
            break
        if not any(map(gpu.is_same_device, gpus)):
            gpus.append(gpu)
    return gpus


def _resolve_name(name: str, installed: list[Gpu] | None) -> Gpu | None:
    """Return the GPU that `name` (an index, a UUID prefix or a MIG id) identifies, or None."""
    if name.startswith("MIG-"):
        return Gpu(name, name)
    if name.isdecimal():
        name = str(int(name))
    elif not name.startswith("GPU-"):
        return None
    if installed is None:
        return Gpu(name)
    matches = [gpu for gpu in installed if gpu.name == name or (gpu.uuid or "").startswith(name)]
    return Gpu(name, matches[0].uuid) if len(matches) == 1 else None


class GpuMap:
    """Maps device indexes to GPUs. An allocated index keeps its GPU across agent restarts."""

    def __init__(self, directory: Path, gpus: list[Gpu]) -> None:
        self._path, self._gpus = directory / DEVICES_FILE, gpus
        self._saved: dict[int, Gpu] = {}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._saved = msgspec.json.decode(self._path.read_bytes(), type=dict[int, Gpu])

    def assign_gpus(self, indexes: Sequence[int], allocated_indexes: Collection[int]) -> list[str]:
        """Return the GPU names for `indexes`. `allocated_indexes` are in use by running containers.

        Raises `NoFreeGpuError` if an index has no free GPU, and `OSError` if the assignment cannot
        be saved.
        """
        gpus_by_index = dict(enumerate(self._gpus)) | self._saved
        assigned = {
            index: gpus_by_index[index] for index in allocated_indexes if index in gpus_by_index
        }
        for index in indexes:
            if index in assigned:
                candidates = list(filter(assigned[index].is_same_device, self._gpus))
            else:
                preferred_gpus = self._gpus[index : index + 1] + self._gpus
                candidates = [
                    g for g in preferred_gpus if not any(map(g.is_same_device, assigned.values()))
                ]
            if not candidates:
                raise NoFreeGpuError(f"no GPU that the agent may use is free for device {index}")
            assigned[index] = candidates[0]
        if (mapping := self._saved | assigned) != self._saved:
            temporary_path = self._path.with_suffix(".new")
            temporary_path.touch(0o600)
            temporary_path.write_bytes(msgspec.json.encode(mapping))
            temporary_path.replace(self._path)
            self._saved = mapping
        return [assigned[index].name for index in indexes]
