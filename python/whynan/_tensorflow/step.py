"""One step of training or evaluation, with all that is needed to run it again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from whynan._tensorflow.private import Tensor
from whynan._tensorflow.program import Program, Slot
from whynan._tensorflow.sites import Site
from whynan._tensorflow.variables import Key, Store, Values


@dataclass
class Step:
    store: Store
    program: Program = field(default_factory=Program)
    # The tensors that the program takes in.
    given: dict[Slot, Any] = field(default_factory=dict)
    names: dict[Slot, str] = field(default_factory=dict)
    constants: set[Slot] = field(default_factory=set)  # Of those, what a function has captured.
    carried: set[Slot] = field(default_factory=set)  # And what the step before had computed.
    # What its random ops and iterators gave, by the key of their node.
    draws: dict[Any, list[Any]] = field(default_factory=dict)
    variables: Values = field(default_factory=dict)  # As it found them.

    trained: set[Key] = field(default_factory=set)
    losses: list[Tensor] = field(default_factory=list)  # As far as they were seen.
    optimizer: Any = None
    optimizer_name: str = ""
    rate: Any = None

    number: int | None = None  # None until it is known to train.
    epoch: int | None = None
    site: Site | None = None
    is_compiled: bool = False
    is_conditional: bool = False  # It may leave its update out, as under a loss scale.
    is_applied: bool = True  # False if it only works the gradients out, for a later run to apply.
    is_dropped: bool = False  # It was bad, and is skipped.
    fitted: list[Any] = field(default_factory=list)  # What `fit` was given as `x` and `y`.
    # The datasets that its batch may be from, each with what it last gave, where that is known.
    datasets: list[tuple[Any, Any]] = field(default_factory=list)
