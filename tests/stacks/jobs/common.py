"""What the jobs share. Each is healthy, unless its argument is `faulty`."""

import hashlib
import sys

import torch

IS_FAULTY = sys.argv[1:] == ["faulty"]


def print_weights(model):
    """One line that differs if any bit of a weight or a buffer does."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    are_finite = all(tensor.isfinite().all() for tensor in model.state_dict().values())
    print("weights:", "finite" if are_finite else "spoiled", digest.hexdigest())
