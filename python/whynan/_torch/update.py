"""Repeats an optimizer's arithmetic for the one weight that it spoiled."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from whynan import _core
from whynan._boot.facts import describe_error
from whynan._core import Phase, Provenance
from whynan._torch import private
from whynan._torch.incident import Update, group_of
from whynan._torch.replay import named, neutral_modes
from whynan._torch.sources import Site
from whynan._torch.tracer import Tracer


def repeat_update(
    update: Update, weight: torch.Tensor, name: str, site: Site | None, experiment: _core.Experiment
) -> _core.Trace:
    """To copy the weights at every step would cost too much, so they are not as they were.

    The repeat starts from what the update left, with the bad elements made finite.
    """
    tracer = Tracer(experiment, {})
    tracer.site, tracer.phase = site, Phase.UPDATE

    def copy_of(tensor: Any, provenance: Provenance, label: str) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        is_kept = provenance is Provenance.GRADIENT or id(tensor) in update.bad_from_start
        copy = tensor.detach().clone() if is_kept else tensor.detach().nan_to_num()
        tracer.ledger.describe(copy, partial(named, provenance, label))
        return copy

    error = ""
    with neutral_modes(experiment, []), tracer.undoing_writes():
        copy = copy_of(weight, Provenance.PARAMETER, name).requires_grad_()
        copy.grad = copy_of(weight.grad, Provenance.GRADIENT, name)
        state = update.optimizer.state.get(weight, {})
        group = {**group_of(update.optimizer, weight), "params": [copy]}
        group.update({key: False for key in ("foreach", "fused") if key in group})
        optimizer = private.without_hooks(update.optimizer)
        optimizer.param_groups = [group]
        optimizer.state = defaultdict(dict)
        for key, item in state.items():
            optimizer.state[copy][key] = copy_of(item, Provenance.OPTIMIZER_STATE, f"{name}.{key}")
        try:
            tracer.call(optimizer.step, (), {})
        except Exception as raised:
            error = describe_error(raised)
        trace = tracer.trace([copy])
    trace.error = error
    trace.gaps = ["the update was repeated from what it left, as the weights before it are gone"]
    return trace
