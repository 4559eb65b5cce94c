"""What the forward passes of a step change: the models' buffers, and the random state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from whynan._torch import randomness
from whynan._torch.modules import Layout, copy_of_buffer
from whynan._torch.tape import Entry


class Rollback:
    def __init__(self) -> None:
        # By id, each table of buffers and its content before the step.
        self._tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._layouts: set[Layout] = set()
        self._randomness: randomness.Saved | None = None

    def before_call(self, entry: Entry) -> None:
        """Of a module in training mode."""
        if self._randomness is None:
            self._randomness = [*entry.randomness, *entry.snapshot.randomness]
        layout = entry.snapshot.layout
        if layout in self._layouts:
            return
        self._layouts.add(layout)
        for table in layout.tables_of_buffers():
            if id(table) not in self._tables:
                content = {name: copy_of_buffer(buffer) for name, buffer in table.items()}
                self._tables[id(table)] = (table, content)

    def restore_buffers(self) -> None:
        for table, content in self._tables.values():
            for name, earlier in content.items():
                present = table.get(name)
                if present is earlier:
                    continue
                if present is not None and _can_hold(present, earlier):
                    present.data.copy_(earlier)  # Unseen by a graph that has saved it.
                else:
                    table[name] = copy_of_buffer(earlier)
        for layout in self._layouts:
            layout.forget_spoiled_statistics()

    @contextmanager
    def buffers_as_before(self) -> Iterator[None]:
        with ExitStack() as stack:
            for table, content in self._tables.values():
                stack.callback(table.update, dict(table))
                table.update(content)
            yield

    def restore_randomness(self) -> None:
        randomness.restore(self._randomness or [])

    def forget(self) -> None:
        self._tables, self._layouts, self._randomness = {}, set(), None


def _can_hold(present: Any, earlier: Any) -> bool:
    are_tensors = type(present) is torch.Tensor and type(earlier) is torch.Tensor
    return (
        are_tensors
        and (present.shape, present.dtype) == (earlier.shape, earlier.dtype)
        and present.is_contiguous()
        and not present.is_inference()
    )
