"""Two healthy Keras models, for `keras_watch.py` to time. The last line printed is JSON."""

from __future__ import annotations

import argparse
import json
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

CLASSES = 10
Loop = tuple[list[Any], tuple[int, ...], int]  # The layers, the shape of a sample, the steps.


def mlp() -> Loop:
    return [keras.layers.Dense(256, activation="relu") for _ in range(3)], (128,), 1500


def convnet() -> Loop:
    layers = []
    for width in (16, 32, 64):
        layers += [keras.layers.Conv2D(width, 3), keras.layers.BatchNormalization()]
        layers += [keras.layers.ReLU(), keras.layers.AveragePooling2D(2)]
    return [*layers, keras.layers.Flatten()], (32, 32, 3), 200


def main() -> None:
    loops = {loop.__name__: loop for loop in (mlp, convnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--check-numerics", action="store_true")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    if options.check_numerics:
        tf.debugging.enable_check_numerics()

    layers, shape, steps = loops[options.loop]()
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(CLASSES)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = np.random.normal(size=(1024, *shape)).astype(np.float32), np.arange(1024) % CLASSES
    batches = tf.data.Dataset.from_tensor_slices(data).repeat().batch(32)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: ends.append(time.perf_counter())
    )
    history = model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[clock])
    warm = ends[len(ends) // 10 :]
    mean = (warm[-1] - warm[0]) / (len(warm) - 1)
    print(json.dumps({"seconds_per_step": mean, "final_loss": history.history["loss"][-1]}))


if __name__ == "__main__":
    main()
