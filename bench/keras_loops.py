"""Two healthy Keras models, for `watch.py` to time."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from turns import Turns

CLASSES = 10
# The layers, the shape of a sample, and the steps in a turn.
Loop = tuple[list[Any], tuple[int, ...], int]


def mlp() -> Loop:
    return [keras.layers.Dense(256, activation="relu") for _ in range(3)], (128,), 100


def convnet() -> Loop:
    layers = []
    for width in (16, 32, 64):
        layers += [keras.layers.Conv2D(width, 3), keras.layers.BatchNormalization()]
        layers += [keras.layers.ReLU(), keras.layers.AveragePooling2D(2)]
    return [*layers, keras.layers.Flatten()], (32, 32, 3), 12


def main() -> None:
    loops = {loop.__name__: loop for loop in (mlp, convnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--peer", action="store_true", help="train under enable_check_numerics")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    if options.peer:
        tf.debugging.enable_check_numerics()

    layers, shape, steps = loops[options.loop]()
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(CLASSES)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = np.random.normal(size=(1024, *shape)).astype(np.float32), np.arange(1024) % CLASSES
    batches = tf.data.Dataset.from_tensor_slices(data).repeat().batch(32)
    turns = Turns()
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: turns.begin() or sys.exit(),
        on_epoch_end=lambda _, logs: turns.end(steps, logs["loss"]),
    )
    model.fit(batches, epochs=10**6, steps_per_epoch=steps, verbose=0, callbacks=[clock])


if __name__ == "__main__":
    main()
