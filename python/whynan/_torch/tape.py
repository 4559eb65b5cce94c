"""Just enough about the last two steps to repeat them: the calls, and what came from outside.

A result that the tape knows how to make again is not kept, so the tape frees no memory later than
the script would, except for the inputs of those steps.
"""

from __future__ import annotations

import weakref
from typing import Any, Union

import torch

from whynan._torch import private, randomness
from whynan._torch.calls import Kind
from whynan._torch.modules import Snapshot
from whynan._torch.sources import Site
from whynan._torch.trees import ATOMS, map_leaves, tensors_in

# A segment is cut short at these sizes. While a graph is being built, it holds the inputs anyway.
_MOST_ENTRIES, _MOST_BYTES, _GRAPH_ALLOWANCE = 8192, 128 << 20, 16
# A tensor from outside is copied before its first write in a segment, up to these sizes.
_LARGEST_ORIGINAL, _LARGEST_ORIGINAL_OF_A_BATCH = 1 << 16, 1 << 22
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_FROZEN_KINDS = (torch.Tensor, torch.Generator)


class Made:
    """Stands for an output of an earlier entry of the same segment."""

    __slots__ = ("entry", "index")

    def __init__(self, entry: Entry, index: int) -> None:
        self.entry = entry
        self.index = index


class Carried:
    """An output of the previous segment. It is kept, as the weights may have changed since."""

    __slots__ = ("entry", "from_model", "index", "tensor")

    def __init__(self, made: Made, tensor: torch.Tensor) -> None:
        self.entry = weakref.ref(made.entry)
        self.index = made.index
        self.from_model = made.entry.model_call > 0
        self.tensor = tensor


class Gradient:
    """Held weakly, or `zero_grad` would no longer free it."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = weakref.ref(tensor)


Frozen = Union[Made, Carried, Gradient, torch.Tensor]
FROZEN = (Made, Carried, Gradient, torch.Tensor)


class Entry:
    __slots__ = (
        "__weakref__", "args", "autocast", "function", "grad_enabled", "inputs", "kind", "kwargs",
        "model_call", "original", "outputs", "randomness", "serial", "site", "snapshot", "written",
    )  # fmt: skip

    def __init__(self, serial: int, kind: Kind, function: Any, site: Site | None) -> None:
        self.serial = serial
        self.kind = kind
        self.function = function
        self.site = site
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.inputs: list[Frozen] = []
        self.outputs: list[weakref.ref[torch.Tensor]] = []
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = _autocast_types() if private.is_any_autocast_enabled() else None
        self.randomness = randomness.save(randomness.torch_generators()) if kind.is_random else None
        self.snapshot: Snapshot | None = None
        # The serial of the latest call of a model that its floating-point inputs come from, or 0.
        self.model_call = 0
        # The owner of the memory that it writes to, and for one from outside, its earlier content.
        self.written: Frozen | None = None
        self.original: torch.Tensor | None = None


def _autocast_types() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return {device: torch.get_autocast_dtype(device) for device in enabled}


def outside_tensor(frozen: Frozen | None) -> torch.Tensor | None:
    """The tensor itself, unless this segment made it."""
    if isinstance(frozen, Gradient):
        return frozen.tensor()
    if isinstance(frozen, Carried):
        return frozen.tensor
    return frozen if isinstance(frozen, torch.Tensor) else None


def is_weight(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


class Segment:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.made: dict[int, Made] = {}
        self.outside: set[int] = set()
        self.gradients: dict[int, Gradient] = {}
        self.originals: dict[int, torch.Tensor] = {}
        self.has_model_call = False
        self.size = 0
        self.bytes = 0

    def find(self, tensor: torch.Tensor) -> Made | None:
        made = self.made.get(id(tensor))
        return made if made is not None and made.entry.outputs[made.index]() is tensor else None


class Tape:
    def __init__(self) -> None:
        self.current = Segment()
        self.previous = Segment()
        self.has_graph = False
        self._serial = 0

    def cut(self) -> None:
        self.previous, self.current = self.current, Segment()

    def is_full(self) -> bool:
        allowance = _GRAPH_ALLOWANCE if self.has_graph else 1
        segment = self.current
        return segment.size > allowance * _MOST_ENTRIES or segment.bytes > allowance * _MOST_BYTES

    def begin(self, kind: Kind, function: Any, args: Any, kwargs: Any, site: Site | None) -> Entry:
        self._serial += 1
        entry = Entry(self._serial, kind, function, site)
        entry.args = tuple([self._freeze(entry, item) for item in args])
        if kwargs:
            entry.kwargs = {name: self._freeze(entry, item) for name, item in kwargs.items()}
        return entry

    def add(self, entry: Entry, result: Any) -> list[torch.Tensor]:
        """Returns the tensors in `result`."""
        segment = self.current
        outputs = tensors_in(result)
        is_float = False
        for index, tensor in enumerate(outputs):
            entry.outputs.append(weakref.ref(tensor))
            segment.made[id(tensor)] = Made(entry, index)
            if tensor.requires_grad:
                self.has_graph = is_float = True
            elif not is_float:
                is_float = tensor.is_floating_point() or tensor.is_complex()
        if outputs and not is_float:
            entry.model_call = 0
        segment.entries.append(entry)
        segment.size += 1 + len(outputs) // 8
        return outputs

    def find(self, tensor: torch.Tensor) -> Made | None:
        return self.current.find(tensor) or self.previous.find(tensor)

    def note_gradient(self, gradient: torch.Tensor) -> None:
        self.current.gradients[id(gradient)] = Gradient(gradient)

    def owner_of(self, tensor: torch.Tensor) -> Frozen:
        """The tensor whose memory this one shows, as far back as this segment knows."""
        owner = self.freeze_tensor(tensor)
        is_view = private.is_view(tensor)
        while isinstance(owner, Made):
            entry = owner.entry
            if entry.written is not None:
                return entry.written
            if not (entry.kind.is_alias or (is_view and entry.kind.may_be_view)):
                break
            owner = entry.inputs[0]
        return owner

    def original_of(self, tensor: torch.Tensor, *, is_batch: bool) -> torch.Tensor | None:
        original = self.current.originals.get(id(tensor))
        limit = _LARGEST_ORIGINAL_OF_A_BATCH if is_batch else _LARGEST_ORIGINAL
        if original is None and tensor.numel() <= limit:
            original = self.current.originals[id(tensor)] = tensor.detach().clone()
        return original

    def freeze_tensor(self, tensor: torch.Tensor) -> Frozen:
        if is_weight(tensor):
            return tensor
        segment = self.current
        made = segment.find(tensor)
        if made is not None:
            return made
        key = id(tensor)
        gradient = segment.gradients.get(key)
        if gradient is not None and gradient.tensor() is tensor:
            return gradient
        if key not in segment.outside:
            segment.outside.add(key)
            # What the previous segment used too is probably the script's own, and costs nothing.
            if key not in self.previous.outside and tensor.layout == torch.strided:
                segment.bytes += tensor.nbytes
        made = self.previous.find(tensor)
        return tensor if made is None else Carried(made, tensor)

    def _freeze(self, entry: Entry, item: Any) -> Any:
        if type(item) in ATOMS:
            return item
        if isinstance(item, torch.Tensor):
            frozen = self.freeze_tensor(item)
            entry.inputs.append(frozen)
            if type(frozen) is Made:
                entry.model_call = max(entry.model_call, frozen.entry.model_call)
            elif type(frozen) is Carried:
                earlier = frozen.entry()
                entry.model_call = max(entry.model_call, earlier.model_call if earlier else 0)
            elif not entry.model_call and item.requires_grad:
                entry.model_call = entry.serial
            return frozen
        if isinstance(item, torch.Generator):
            entry.randomness = [*(entry.randomness or ()), *randomness.save([item])]
            return item
        if type(item).__name__ == "ndarray":
            if id(item) not in self.current.outside and id(item) not in self.previous.outside:
                self.current.bytes += item.nbytes
            self.current.outside.add(id(item))
            return item
        return map_leaves(lambda leaf: self._freeze(entry, leaf), _FROZEN_KINDS, item)
