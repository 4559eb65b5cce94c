"""What the watch costs under Keras, beside a plain run and `enable_check_numerics`.

    python bench/keras_watch.py [--rounds N] [SCRIPT [ARGS...]]

Each round runs a training script once in each way, in a process of its own and on one core. The
script must take `--check-numerics`, and print as its last line JSON with `seconds_per_step` and
`final_loss`. Without one, the loops of `bench/keras_loops.py` are timed.
"""

from __future__ import annotations

from watch import Peer, main

if __name__ == "__main__":
    peer = Peer("enable_check_numerics", "--check-numerics", time_key="seconds_per_step")
    main(__doc__, peer, "keras_loops.py", ("mlp", "convnet"))
