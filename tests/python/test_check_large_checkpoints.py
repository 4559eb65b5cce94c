"""Checkpoints from the hub, from `transformers`' Trainer, and of 2 GB."""

from __future__ import annotations

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_support import assert_healthy, assert_numpy_statistics, cause_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded")]

# A child's `ru_maxrss` starts from that of its parent, which holds torch.
MEASURE = """
import sys, whynan
print(whynan.check(sys.argv[1]).findings[0]["where"][0]["note"])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.parametrize(
    ("model", "file", "tensors"),
    [
        ("timm/resnet18.a1_in1k", "model.safetensors", 122),
        ("distilbert/distilgpt2", "model.safetensors", 82),
        ("google/flan-t5-small", "model.safetensors", 190),
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", 100),
    ],
)
def test_hub_checkpoints_are_healthy(model, file, tensors):
    from huggingface_hub import hf_hub_download

    report = assert_healthy(hf_hub_download(model, file))
    assert json.loads(report.to_json())["read"]["files"][0]["items"] >= tensors


def test_the_folders_of_a_trainer(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=12, save_steps=4, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    model.save_pretrained(tmp_path / "final", max_shard_size="2KB")
    assert "checkpoint-12, the last safe" in " ".join(str(assert_healthy(tmp_path)).split())

    file = tmp_path / "checkpoint-12/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["transformer.wte.weight"][3, 1] = torch.nan
    save_file(weights, file)
    finding = cause_in(tmp_path, "weights/non-finite")
    assert finding["facts"]["last_safe"].endswith("checkpoint-8")
    assert_numpy_statistics(finding, weights["transformer.wte.weight"])


@pytest.mark.parametrize("form", ["safetensors", "tied", "sliced"])
def test_two_gigabytes_take_under_200_megabytes(tmp_path, form):
    path = tmp_path / "model"
    weight = torch.full((1 << 17, 1 << 12), 0.02)
    weight[-1, 0] = torch.nan
    if form == "safetensors":
        save_file({"embed.weight": weight}, path)
    else:
        other = weight.detach() if form == "tied" else weight[:, 8:]
        torch.save({"embed.weight": weight, "head.weight": other}, path)
    try:
        output = subprocess.check_output([sys.executable, "-c", MEASURE, path], text=True)
    finally:
        path.unlink()
    note, kilobytes = output.splitlines()
    assert note == "1 of 536870912 values is NaN, in row 131071"
    assert int(kilobytes) < 200_000
