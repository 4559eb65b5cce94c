"""A bad step as the watch saw it."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from whynan import _core
from whynan._boot.facts import encodable
from whynan._torch.loading import Load
from whynan._torch.recording import Recording
from whynan._torch.sources import Site, is_plumbing, source_at, source_of


@dataclass
class Update:
    optimizer: torch.optim.Optimizer
    bad_from_start: set[int]  # Ids of tensors in its state.


@dataclass
class Incident:
    harm: _core.Harm
    subject: Recording | Update | Load | None  # What can be run again.
    site: Site | None
    step: int
    epoch: int | None
    tensor: torch.Tensor | str = ""
    error: str = ""
    tolerated: bool = False
    loss_scale: float | None = None
    # With their values at the time, if training has gone on since.
    weights: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()


def sighting_of(incident: Incident, names: dict[int, str], optimizer: Any) -> _core.Sighting:
    tensor = incident.tensor
    sighting = _core.Sighting(
        harm=incident.harm,
        source=source_of(incident.site),
        tensor=tensor if isinstance(tensor, str) else names.get(id(tensor), "a weight"),
        error=incident.error,
        step=incident.step,
        is_step_known=incident.subject is not None,
        epoch=incident.epoch,
        rank=torch.distributed.get_rank() if is_distributed() else None,
        tolerated=incident.tolerated,
        loss_scale=incident.loss_scale,
        earlier_faults=_earlier_faults(),
        threads=torch.get_num_threads(),
        environment=environment(),
    )
    if optimizer is not None:
        sighting.optimizer = type(optimizer).__name__
        sighting.optimizer_settings = _settings_of(optimizer, tensor)
    return sighting


def is_distributed() -> bool:
    distributed = torch.distributed
    is_started = distributed.is_available() and distributed.is_initialized()
    return is_started and distributed.get_world_size() > 1


def group_of(optimizer: Any, weight: object) -> dict[str, Any]:
    groups: list[dict[str, Any]] = optimizer.param_groups
    return next((g for g in groups if any(each is weight for each in g["params"])), groups[0])


def _settings_of(optimizer: Any, weight: object) -> dict[str, float]:
    return {
        str(name): float(setting)
        for name, setting in group_of(optimizer, weight).items()
        if (isinstance(setting, (int, float)) and not isinstance(setting, bool))
        or (isinstance(setting, torch.Tensor) and setting.numel() == 1)
    }


def _earlier_faults() -> list[_core.EarlierFault]:
    """NumPy warns of such arithmetic, and Python remembers where it has warned."""
    faults = []
    for module in list(sys.modules.values()):
        scope = vars(module) if type(module) is type(sys) else {}
        file = scope.get("__file__") or ""
        for key in list(scope.get("__warningregistry__", ())):
            if isinstance(key, tuple) and "encountered in" in key[0] and not is_plumbing(file):
                faults.append(_core.EarlierFault(source=source_at(file, key[2]), text=key[0]))
    return faults


def environment() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu": f"{_cpu_name()} ({torch.backends.cpu.get_cpu_capability()})",
    }
    if "numpy" in sys.modules:
        found["numpy"] = sys.modules["numpy"].__version__
    if torch.cuda.is_initialized():
        found["gpu"] = f"{torch.cuda.get_device_name()} (CUDA {torch.version.cuda})"
    return found


def _cpu_name() -> str:
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return encodable(line.partition(":")[2].strip())
    return platform.machine()
