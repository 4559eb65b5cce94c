"""Trains on two ranks over gloo, in the scenario that the arguments name. Run by the tests."""

from __future__ import annotations

import argparse
import hashlib
import math
import os
import tempfile
import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

BAD_SAMPLE = 27  # On rank 1, in step 3.
DDP_MODELS = weakref.WeakSet()


def loader_of(rank, fault):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(48, 4, generator=generator)
    labels, scales = torch.randint(3, (48,), generator=generator), torch.ones(48, 1)
    if fault == "input":
        inputs[BAD_SAMPLE, 2] = math.nan
    elif fault == "gradient":
        scales[BAD_SAMPLE] = 0
    elif fault == "label":
        labels[BAD_SAMPLE] = 3
    elif fault == "ignored":
        labels[25:32:2] = -100
    kept = [i for i in range(rank, 48, 2) if fault != "left-out" or i // 8 != BAD_SAMPLE // 8]
    return DataLoader(Subset(TensorDataset(inputs, labels, scales), kept), batch_size=4)


class Exchange(nn.Module):
    """Averages over the ranks in the forward pass, for the log or for the result."""

    def __init__(self, *, is_used):
        super().__init__()
        self.is_used = is_used

    def forward(self, logits):
        level = logits.detach().abs().mean()
        dist.barrier()
        dist.all_reduce(level)
        self.logged = level / 2
        return logits / self.logged if self.is_used else logits


def model_of(wrapper):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
    if wrapper in ("logging", "sharing"):
        model.append(Exchange(is_used=wrapper == "sharing"))
    if wrapper in ("ddp", "logging", "sharing"):
        return nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if wrapper == "nested":
        options = {"device_id": torch.device("cpu"), "use_orig_params": True}
        model[0] = FullyShardedDataParallel(model[0], **options)
        return FullyShardedDataParallel(model, **options)
    from torch.distributed.fsdp import fully_shard  # It is there from torch 2.6 on.

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def count_of_collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def train(rank, wrapper, fault):
    model = model_of(wrapper)
    if wrapper == "ddp":
        DDP_MODELS.add(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    first_collective = count_of_collectives()
    for inputs, labels, scales in loader_of(rank, fault):
        logits = model(inputs)
        loss = F.cross_entropy(logits, labels) + (logits * scales).abs().sqrt().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    collectives = count_of_collectives() - first_collective
    shards = [w.to_local() if hasattr(w, "to_local") else w for w in model.parameters()]
    digest = hashlib.sha256(str([shard.tolist() for shard in shards]).encode()).hexdigest()
    return f"{digest} {collectives}"


def run_rank(rank, options, /, **group):
    dist.init_process_group("gloo", **group)
    try:
        for scenario in options.scenarios:
            os.write(1, f"{scenario} {rank} {train(rank, *scenario.split(':'))}\n".encode())
    finally:
        if options.barrier_at_exit:
            dist.barrier()
    # One that outlives the group frees it with the GIL held, for which gloo's thread may wait.
    assert not DDP_MODELS, "the model is still alive"
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scenarios", nargs="+", metavar="WRAPPER:FAULT")
    parser.add_argument("--barrier-at-exit", action="store_true")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if "RANK" in os.environ:
        rank = int(os.environ["RANK"])
        run_rank(rank, options, init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        return
    # Forked ranks need not import torch again, and no launcher ends one when the other fails.
    torch.optim.SGD([torch.zeros(1)])
    with tempfile.TemporaryDirectory() as folder:
        group = {"init_method": f"file://{folder}/store", "world_size": 2}
        context = torch.multiprocessing.get_context("fork")
        ranks = [
            context.Process(target=run_rank, args=(rank, options), kwargs={"rank": rank, **group})
            for rank in range(2)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    raise SystemExit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
