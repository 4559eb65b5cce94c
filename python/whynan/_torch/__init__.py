"""The PyTorch adapter. It records and runs experiments; the core judges.

While training is healthy, `intercept` shows each call to `watch`, which puts it on a `tape` of the
last two `segments`. Checks look at `gradients`, `updates`, `statistics`, the `results` of an
evaluation and the script's `endings`. Each hands what is bad to `adapter`, which decides whether it
needs a diagnosis. For one, `subject` has the tape played again under the `tracer`, or a batch
fetched again by `reload`, as often as the core asks.
"""

from __future__ import annotations

import torch

from whynan._adapter import Adapter, Host, require_version


def attach(host: Host) -> Adapter:
    require_version("PyTorch", str(torch.__version__), oldest=(2, 4))
    from whynan._torch.adapter import TorchAdapter  # It leans on what an older torch lacks.

    return TorchAdapter(host)
