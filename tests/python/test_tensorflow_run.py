"""`whynan run` on whole Keras scripts, and their capsules."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

SCRIPT = """
import keras
import numpy as np

keras.utils.set_random_seed(0)
inputs = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
targets = np.ones((32, 1), "float32")
targets[19] = -1


def loss_of(targets, outputs):
    return keras.ops.square(outputs - keras.ops.log(targets))


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", loss_of)
model.fit(inputs, targets, batch_size=8, shuffle=False, verbose=0)
print("finished")
"""


def whynan(folder, *arguments, backend="tensorflow"):
    command = [sys.executable, "-m", "whynan", arguments[0], "--json", "out.json", *arguments[1:]]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, json.loads((folder / "out.json").read_text())


def assert_names_the_log(done, report):
    finding = report["findings"][0]
    place = finding["where"][0]
    assert (done.returncode, done.stdout) == (1, "finished\n"), done.stderr
    assert (finding["rule"], place["line"], place["step"]) == ("domain/negative-argument", 12, 2)


@pytest.mark.skipif(version("keras").startswith("2."), reason="the script needs Keras 3")
def test_a_capsule_replays_without_the_script(tmp_path):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    home.mkdir()
    elsewhere.mkdir()
    (home / "train.py").write_text(SCRIPT)
    assert_names_the_log(*whynan(home, "run", "--capsule", elsewhere / "a.capsule", "train.py"))
    (home / "train.py").unlink()

    done, report = whynan(elsewhere, "replay", "a.capsule")
    assert done.returncode == 1, done.stderr
    assert [each["rule"] for each in report["findings"]] == ["domain/negative-argument"]
    assert "this machine gives the same result" in done.stdout


JOB = """
import keras
import numpy as np
import tensorflow as tf

# This raises once anything has started TensorFlow's runtime.
tf.config.threading.set_inter_op_parallelism_threads(2)


class Farewell:
    def __del__(self):
        print("farewell")


def loss_of(targets, outputs):
    return tf.square(outputs - tf.math.log(targets))


log, farewell = open("log.txt", "w"), Farewell()
keras.utils.set_random_seed(0)
inputs = np.random.normal(size=(32, 4)).astype("float32")
targets = np.ones((32, 1), "float32")
targets[19] = TARGET
layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("adam", loss_of)
start = model.get_weights()
logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: print(logs, file=log))
model.fit(inputs, targets, batch_size=8, epochs=2, verbose=0, callbacks=[logger])
np.save("first.npy", np.concatenate([each.ravel() for each in model.get_weights()]))

model.set_weights(start)
for x in tf.data.Dataset.from_tensor_slices(inputs).shuffle(32).batch(8):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(loss_of(2.0, model(x, training=True)))
    weights = model.trainable_weights
    for weight, gradient in zip(weights, tape.gradient(loss, weights)):
        weight.assign_sub(0.1 * gradient)
print(float(loss), model.get_weights(), np.random.rand(), float(tf.random.normal(())))
"""


@pytest.mark.parametrize("target", [-1, pytest.param(1, marks=pytest.mark.slow)])
def test_by_default_a_job_prints_writes_and_ends_as_in_a_plain_run(tmp_path, target):
    plain, watched = tmp_path / "plain", tmp_path / "watched"
    for folder in (plain, watched):
        folder.mkdir()
        (folder / "train.py").write_text(JOB.replace("TARGET", str(target)))
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    expected = subprocess.check_output([sys.executable, "train.py"], cwd=plain, env=environment)
    done, report = whynan(watched, "run", "--no-capsule", "train.py")

    assert done.stdout == expected.decode(), done.stderr
    assert done.stdout.endswith("farewell\n")
    assert (plain / "log.txt").read_text().count("\n") == 2
    for name in ("log.txt", "first.npy"):
        assert (watched / name).read_bytes() == (plain / name).read_bytes()
    rules = ["domain/negative-argument"] * (target < 0)
    assert (done.returncode, [each["rule"] for each in report["findings"]]) == (len(rules), rules)


@pytest.mark.slow
def test_keras_on_pytorch_is_watched_as_pytorch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert_names_the_log(*whynan(tmp_path, "run", "--no-capsule", "train.py", backend="torch"))
