"""`whynan run` on whole Keras scripts, and their capsules."""

import json
import os
import subprocess
import sys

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
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert (finding["rule"], place["line"], place["step"]) == ("domain/negative-argument", 12, 2)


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


@pytest.mark.slow
def test_keras_on_pytorch_is_watched_as_pytorch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert_names_the_log(*whynan(tmp_path, "run", "--no-capsule", "train.py", backend="torch"))
