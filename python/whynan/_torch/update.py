"""Repeats an optimizer's arithmetic for the one weight that it spoiled."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from whynan import _core
from whynan._boot.facts import describe_error
from whynan._core import Phase, Provenance
from whynan._torch import private, tensors
from whynan._torch.incident import Update, group_of
from whynan._torch.replay import named, neutral_modes
from whynan._torch.sources import Site
from whynan._torch.tracer import Tracer
from whynan._torch.weights import parameters_of


def repeat_update(
    update: Update, weight: torch.Tensor, name: str, site: Site | None, experiment: _core.Experiment
) -> _core.Trace:
    """To copy the weights at every step would cost too much, so they are not as they were.

    The repeat starts from what the update left, with the bad elements made finite.
    """
    tracer = Tracer(experiment, {})
    tracer.site, tracer.phase = site, Phase.UPDATE
    error = ""
    with neutral_modes(experiment, []), tracer.undoing_writes():
        optimizer, copy = _copy_for(update, weight, name, experiment, tracer)
        try:
            tracer.call(optimizer.step, (), {})
        except Exception as raised:
            error = describe_error(raised)
        trace = tracer.trace([copy])
    trace.error = error
    trace.gaps = ["the update was repeated from what it left, as the weights before it are gone"]
    return trace


def attempt_update(update: Update, experiment: _core.Experiment) -> _core.Trial:
    """For every weight that has a gradient, one at a time, so that few copies are alive at once."""
    if experiment.patches or experiment.rows or experiment.widen:
        return _core.Trial(is_refused=True)
    gradients, results = [], []
    for weight in parameters_of(update.optimizer):
        if weight.grad is None:
            continue
        tracer = Tracer(experiment, {})
        with neutral_modes(experiment, []), tracer.undoing_writes():
            optimizer, copy = _copy_for(update, weight, "", experiment, tracer)
            tracer.call(optimizer.step, (), {})
            gradients.append(tensors.stats_of(weight.grad))
            results.append(tensors.stats_of(copy))
    return _core.Trial(gradients=gradients, results=results)


def _copy_for(
    update: Update, weight: torch.Tensor, name: str, experiment: _core.Experiment, tracer: Tracer
) -> tuple[Any, torch.Tensor]:
    """An optimizer that holds nothing but a copy of `weight`, and that copy."""

    def copy_of(tensor: Any, provenance: Provenance, label: str) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        is_kept = provenance is Provenance.GRADIENT or id(tensor) in update.bad_from_start
        copy = tensor.detach().clone() if is_kept else tensor.detach().nan_to_num()
        tracer.ledger.describe(copy, partial(named, provenance, label))
        return copy

    copy = copy_of(weight, Provenance.PARAMETER, name).requires_grad_()
    copy.grad = copy_of(weight.grad, Provenance.GRADIENT, name)
    state = {} if experiment.initialise_bad_state else update.optimizer.state.get(weight, {})
    group = {
        **group_of(update.optimizer, weight),
        **experiment.optimizer_settings,
        "params": [copy],
    }
    group.update({key: False for key in ("foreach", "fused") if key in group})
    optimizer = private.without_hooks(update.optimizer)
    optimizer.param_groups = [group]
    optimizer.state = defaultdict(dict)
    for key, item in state.items():
        optimizer.state[copy][key] = copy_of(item, Provenance.OPTIMIZER_STATE, f"{name}.{key}")
    return optimizer, copy
