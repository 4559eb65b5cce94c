"""A real model from the hub that is known to overflow in half precision."""

from __future__ import annotations

import re

import pytest
import torch

from conftest import are_finite, descend, failure_of, seed_everything, sgd

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded")]

NAME = "google/flan-t5-small"
FEED_FORWARD = re.compile(r"(encoder\.block\.\d+\.layer\.1|decoder\.block\.\d+\.layer\.2)(\.|$)")


def overflows_before_the_first_nan(model, batch):
    """The innermost modules that turn finite inputs into an infinity, as forward hooks see it."""
    names = {module: name for name, module in model.named_modules()}
    overflows, nans = [], []

    def look(module, inputs, output):
        if nans or not isinstance(output, torch.Tensor):
            return
        is_inherited = overflows and overflows[-1].startswith(names[module] + ".")
        if output.isnan().any():
            nans.append(names[module])
        elif output.isinf().any() and inputs[0].isfinite().all() and not is_inherited:
            overflows.append(names[module])

    hooks = [module.register_forward_hook(look) for module in names]
    loss = model(**batch).loss
    for hook in hooks:
        hook.remove()
    assert loss.isnan()
    return overflows


def test_flan_t5_overflows_in_a_feed_forward_layer():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(NAME).half().train()
    batch = AutoTokenizer.from_pretrained(NAME)(
        ["translate English to German: The house is wonderful.", "summarize: The cat slept a lot."],
        text_target=["Das Haus ist wunderbar.", "A cat slept."],
        padding=True,
        return_tensors="pt",
    )
    seed_everything()
    overflows = overflows_before_the_first_nan(model, batch)

    seed_everything()
    report = failure_of(lambda: descend(sgd(model, 1e-5), model(**batch).loss))
    cause = report.findings[0]
    place = cause["where"][0]
    assert cause["rule"].startswith("overflow/"), str(report)
    assert FEED_FORWARD.match(place["module"]), str(report)
    # T5 clamps the earlier overflows away, so it is the last one that does the harm.
    assert place["module"] == overflows[-1], str(report)
    assert (place["step"], place["phase"]) == (0, "forward")
    assert are_finite(model)
