"""Models for `whynan precision`, exported to ONNX: three from the hub, and three small ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

Arrays = dict[str, NDArray[Any]]

TEXTS = (
    ["Translate to German: the train to the coast leaves at nine.", "Is a whale a fish?"],
    ["Summarise: rain fell all week, and the river rose over its banks.", "Name a red fruit."],
)
ANSWERS = (["Der Zug an die Küste fährt um neun.", "No"], ["The river flooded.", "A cherry"])


@dataclass
class Exported:
    path: Path
    inputs: Arrays
    unseen: Arrays  # Other inputs, for a repair to prove itself on.
    module: nn.Module | None = None  # What it was exported from.


class Formula(nn.Module):
    """One tensor from a model and its inputs, which are passed on by name."""

    def __init__(self, model: nn.Module, names: list[str], pick: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.names, self.pick = model, names, pick

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.pick(self.model, **dict(zip(self.names, inputs)))


def export(
    path: Path, model: nn.Module, pick: Callable[..., Tensor], *batches: Mapping[str, Tensor]
) -> Exported:
    names = list(batches[0])
    module = Formula(model, names, pick).eval()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        example = tuple(batches[0].values())
        torch.onnx.export(module, example, path, input_names=names, opset_version=17, dynamo=False)
    inputs, unseen = ({name: it.numpy() for name, it in batch.items()} for batch in batches)
    return Exported(path, inputs, unseen, module)


def resnet_50(folder: Path) -> Exported:
    from sklearn.datasets import load_sample_images
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    mean, spread = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    photos = [(torch.tensor(it) / 255 - mean) / spread for it in load_sample_images().images]
    batches = [{"pixel_values": F.interpolate(it.permute(2, 0, 1)[None], 224)} for it in photos]
    return export(folder / "resnet-50.onnx", model, lambda run, **it: run(**it).logits, *batches)


def minilm(folder: Path) -> Exported:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    path = folder / "minilm.onnx"
    path.write_bytes(Path(hf_hub_download(name, "onnx/model.onnx")).read_bytes())
    tokenize = AutoTokenizer.from_pretrained(name)
    inputs, unseen = (dict(tokenize(it, padding=True, return_tensors="np")) for it in TEXTS)
    return Exported(path, inputs, unseen)


def flan_t5(folder: Path) -> Exported:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google/flan-t5-small"
    model = AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    tokenize = AutoTokenizer.from_pretrained(name)
    padded = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    batches = []
    for texts, answers in zip(TEXTS, ANSWERS):
        ids = tokenize(answers, max_length=12, **padded).input_ids
        batch = tokenize(texts, max_length=20, **padded)
        batches.append({**batch, "decoder_input_ids": F.pad(ids[:, :-1], (1, 0))})

    def logits(run: Any, **inputs: Tensor) -> Any:
        return run(**inputs, use_cache=False).logits

    return export(folder / "flan-t5-small.onnx", model, logits, *batches)


def _small(path: Path, block: Callable[[nn.Module, Tensor], Tensor], depth: int) -> Exported:
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(depth))

    def forward(model: nn.ModuleList, x: Tensor) -> Tensor:
        for layer in model[:-1]:
            x = x + F.gelu(layer(x))
        return block(model[-1], x)

    batches = [torch.randn(8, 64) * (torch.arange(8) != empty)[:, None] for empty in (2, 5)]
    return export(path, layers, forward, *({"x": it} for it in batches))


def squares(folder: Path) -> Exported:
    """An RMS norm that is written out squares values of several hundred."""

    def block(layer: nn.Module, x: Tensor) -> Tensor:
        large: Tensor = layer(x) * 300
        return large / (large.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt()

    return _small(folder / "squares.onnx", block, 8)


def epsilon(folder: Path) -> Exported:
    """A row of zeros meets the 1e-12 of `normalize`."""
    return _small(folder / "epsilon.onnx", lambda layer, x: F.normalize(layer(x)), 8)


def exponent(folder: Path) -> Exported:
    """A softmax that is written out does not subtract the largest logit."""

    def block(layer: nn.Module, x: Tensor) -> Tensor:
        weights: Tensor = (layer(x) + 12).exp()
        return weights / weights.sum(-1, keepdim=True)

    return _small(folder / "exponent.onnx", block, 8)


MODELS = {it.__name__: it for it in (squares, epsilon, exponent, resnet_50, minilm, flan_t5)}
