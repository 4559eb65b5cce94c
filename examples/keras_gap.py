"""Keras trains on a table with one missing value.

whynan run examples/keras_gap.py
"""

import keras
import numpy as np

keras.utils.set_random_seed(0)
readings = np.random.normal(size=(640, 6)).astype(np.float32)
demand = readings.sum(axis=1)
readings[417, 2] = np.nan

model = keras.Sequential([keras.layers.Dense(16, activation="relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(readings, demand, epochs=3, verbose=2)
