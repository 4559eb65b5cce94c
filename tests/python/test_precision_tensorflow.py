"""`whynan precision` on TensorFlow's forms. TensorFlow itself writes them, and runs the repairs."""

from __future__ import annotations

import json
import zipfile

import numpy as np
import pytest

import whynan
from conftest import assert_finding
from whynan._precision.libraries import load
from whynan._precision.tensorflow import graph as graphs
from whynan._precision.walk import PlainWalk

tf = load("tensorflow")
keras = load("keras")
v1 = tf.compat.v1

PICTURES, UNSEEN = np.random.default_rng(0).random((2, 4, 8, 8, 3), np.float32)
STALE = "norm/stale-statistics"


def computed(path, feeds):
    graph = graphs.load(str(path), (), list(feeds))
    return list(PlainWalk(graph).outputs(feeds).values())


def run_frozen(path, output, **feeds):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
        result = session.run(f"{output}:0", {f"{name}:0": it for name, it in feeds.items()})
    return result, {op.name: op for op in graph.get_operations()}


def freeze(path, compute, shape=(None, 8)):
    traced = tf.function(compute, autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec(shape, name="x")).graph
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def train_without_updates(folder):
    """A TF1 training graph whose train op never runs the updates of the moving statistics."""
    random = np.random.default_rng(1)
    x = images = v1.placeholder(tf.float32, [None, 8, 8, 3], "images")
    labels = v1.placeholder(tf.float32, [None, 8], "labels")
    training = v1.placeholder(tf.bool, [], "phase")

    def layer(x):
        kernel = random.normal(0, 3, (3, 3, x.shape[-1], 8)).astype(np.float32)
        x = tf.nn.conv2d(x, v1.get_variable("kernel", initializer=kernel), 1, "SAME")
        mean = v1.get_variable("moving_mean", initializer=tf.zeros(8), trainable=False)
        variance = v1.get_variable("moving_variance", initializer=tf.ones(8), trainable=False)
        affine = tf.ones(8), tf.zeros(8)
        y, *seen = tf.cond(
            training,
            lambda: v1.nn.fused_batch_norm(x, *affine),
            lambda: v1.nn.fused_batch_norm(x, *affine, mean, variance, is_training=False),
        )
        for moving, value in zip((mean, variance), seen):
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, v1.assign(moving, value))
        return tf.nn.relu(y)

    for index in range(5):
        with v1.variable_scope(f"layer{index}"):
            x = layer(x)
    scores = tf.reduce_mean(x, [1, 2], name="scores")
    loss = tf.reduce_mean(tf.square(scores - labels))
    step = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        for _ in range(3):
            session.run(step, {images: PICTURES, labels: np.ones((4, 8)), training: True})
        v1.train.Saver().save(session, str(folder / "net"))
        return [session.run(scores, {images: PICTURES, training: it}) for it in (False, True)]


@pytest.mark.parametrize("has_switches", [True, False])
def test_a_training_graph_with_stale_statistics_is_frozen_and_mended(tmp_path, has_switches):
    (v1.disable_control_flow_v2 if has_switches else v1.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default():
            in_inference, in_training = train_without_updates(tmp_path)
    finally:
        v1.enable_control_flow_v2()
    meta, fixed = tmp_path / "net.meta", tmp_path / "fixed.pb"
    np.testing.assert_allclose(computed(meta, {"images": PICTURES})[0], in_inference, rtol=1e-4)

    report = whynan.precision(meta, PICTURES, fix=fixed)
    assert assert_finding(report, STALE)["fixes"][0]["verified"]
    text = " ".join(str(report).split())
    assert "phase is false" in text
    assert "after 3 training steps" in text
    assert "UPDATE_OPS" in text
    scores, ops = run_frozen(fixed, "scores", images=PICTURES)
    np.testing.assert_allclose(scores, in_training, atol=0.01)
    assert [name for name, op in ops.items() if op.type == "Placeholder"] == ["images"]
    assert whynan.precision(fixed, UNSEEN).verdict == "healthy"


def convolutional(spread):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((8, 8, 3), name="image")]
    for index in range(4):
        start = keras.initializers.RandomNormal(stddev=spread)
        layers += [
            keras.layers.Conv2D(8, 3, padding="same", kernel_initializer=start),
            keras.layers.BatchNormalization(name=f"norm{index}"),
            keras.layers.ReLU(),
        ]
    return keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D()])


def store(model, folder, form):
    path = folder / form
    model.save(path) if form.endswith(".keras") else model.export(str(path), verbose=False)
    return path


@pytest.mark.parametrize("form", ["model.keras", "saved_model"])
def test_keras_statistics_are_recomputed(tmp_path, form):
    model, fixed = convolutional(spread=3), tmp_path / "fixed.pb"
    report = whynan.precision(store(model, tmp_path, form), PICTURES, fix=fixed)
    assert_finding(report, STALE)
    assert "moving_variance" in str(report)
    result, _ = run_frozen(fixed, "output_0", image=PICTURES)
    np.testing.assert_allclose(result, model(PICTURES, training=True), atol=0.01)


def test_initial_statistics_that_fit_are_healthy(tmp_path):
    path = store(convolutional(spread=0.2), tmp_path, "model.keras")
    assert whynan.precision(path, PICTURES).verdict == "healthy"


@pytest.mark.parametrize("form", ["model.keras", "saved_model"])
def test_a_recurrent_model_is_run_turn_by_turn(tmp_path, form):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    given = keras.Input((3,), dtype="int32", name="ids")
    model = keras.Sequential([given, layers.Embedding(9, 4), layers.LSTM(4), layers.Dense(2)])
    path, ids = store(model, tmp_path, form), np.array([[1, 8, 3]], np.int32)
    np.testing.assert_allclose(computed(path, {"ids": ids})[0], model(ids), rtol=1e-4)
    assert whynan.precision(path, fix=tmp_path / "half.pb").verdict == "healthy"
    result, _ = run_frozen(tmp_path / "half.pb", "output_0", ids=ids)
    np.testing.assert_allclose(result, model(ids), atol=1e-3)


def scaled_to_unit(x):
    x = tf.matmul(tf.tanh(x), tf.eye(8) * 900, name="project")
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x, name="square"), 1, keepdims=True))


def test_an_overflow_is_mended_as_real_half_kernels_confirm(tmp_path):
    x, unseen = np.random.default_rng(2).normal(size=(2, 4, 8)).astype(np.float32)
    path, fixed = freeze(tmp_path / "model.pb", scaled_to_unit), tmp_path / "mixed.pb"
    finding = whynan.precision(path, x, fix=fixed).findings[0]
    assert finding["rule"].startswith("overflow/")
    assert finding["where"][0]["node"] == "square"
    assert finding["fixes"][0]["verified"]
    result, ops = run_frozen(fixed, "Identity", x=unseen)
    np.testing.assert_allclose(result, scaled_to_unit(unseen), atol=0.01)
    assert ops["project"].outputs[0].dtype == tf.float16
    assert ops["square"].outputs[0].dtype == tf.float32
    assert whynan.precision(fixed, unseen).verdict == "healthy"


def test_an_overflow_inside_a_loop_is_named(tmp_path):
    def compute(x):
        def turn(count, x):
            return count + 1, tf.math.log(tf.exp(x, name="grow")) + 4

        return tf.while_loop(lambda count, _: count < 5, turn, (0, x), name="loop")[1]

    report = whynan.precision(freeze(tmp_path / "model.pb", compute), np.ones((1, 8), np.float32))
    assert report.findings[0]["where"][0]["node"].endswith("loop/grow")


@pytest.mark.parametrize(
    "dropout",
    [
        lambda x: tf.nn.dropout(x, 0.25),
        lambda x: tf.nn.experimental.stateless_dropout(x, 0.25, [1, 2]),
        lambda x: x * tf.floor(0.75 + tf.random.uniform(tf.shape(x))),
    ],
)
def test_dropout_that_was_left_on(tmp_path, dropout):
    report = whynan.precision(freeze(tmp_path / "model.pb", dropout))
    assert "25%" in str(assert_finding(report, "config/training-mode"))


def test_moments_over_the_batch_are_training_mode(tmp_path):
    def normalised(axis):
        def compute(x):
            mean, variance = keras.ops.moments(x, [axis], keepdims=True)
            return (x - mean) * tf.math.rsqrt(variance + 0.1)

        return whynan.precision(freeze(tmp_path / "model.pb", compute))

    assert_finding(normalised(0), "norm/training-mode")
    assert normalised(1).verdict == "healthy"


def test_a_training_graph_that_reads_a_pipeline(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        data = tf.data.Dataset.from_tensors((tf.ones([2, 4]), [0, 1]))
        x, labels = v1.data.make_one_shot_iterator(data).get_next()
        training = v1.placeholder_with_default(True, [], "is_training")
        hidden = tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x)
        logits = hidden @ v1.get_variable("kernel", initializer=tf.eye(4))
        chances = tf.nn.softmax(logits, name="chances")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(loss))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "net"))
        v1.saved_model.simple_save(session, str(tmp_path / "export"), {"rows": x}, {"p": chances})
    report = whynan.precision(tmp_path / "net.index")
    assert report.verdict == "healthy"
    assert "the result is chances" in str(report)
    # An export does run with its default.
    report = whynan.precision(tmp_path / "export", {"rows": np.ones((2, 4))})
    assert_finding(report, "config/training-mode")
    assert "rows [2, 4]" in str(report)


def test_no_code_from_a_model_runs(tmp_path):
    mark = tmp_path / "mark"

    def compute(x):
        return x + tf.strings.to_number(tf.io.read_file(str(mark)))

    with pytest.raises(ValueError, match="does not run the ReadFile"):
        whynan.precision(freeze(tmp_path / "model.pb", compute))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x, name="own")])
    with pytest.raises(ValueError, match=r"Lambda 'own'.*runs no code"):
        whynan.precision(store(model, tmp_path, "model.keras"))


@pytest.mark.parametrize(
    "entry",
    [
        {"module": "keras", "class_name": "layers.TFSMLayer", "config": {}},
        {"module": "keras", "class_name": "function", "config": "utils.get_file"},
        {"class_name": "Sequential", "compile_config": {"loss": {"class_name": "__lambda__"}}},
    ],
)
def test_nor_does_code_under_another_name(tmp_path, entry):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        config = {"class_name": "Sequential", "config": {"layers": [entry]}}
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(ValueError, match="runs no code"):
        whynan.precision(tmp_path / "model.keras")


def test_damaged_files_are_refused_by_name(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    folder = store(model, tmp_path, "saved_model")
    files = [
        freeze(tmp_path / "model.pb", scaled_to_unit),
        store(model, tmp_path, "model.keras"),
        folder / "variables" / "variables.data-00000-of-00001",
        folder / "variables" / "variables.index",
        folder / "saved_model.pb",
    ]
    for file in files:
        file.write_bytes(file.read_bytes()[:13])
        path = folder if folder in file.parents else file
        with pytest.raises(ValueError, match=path.name):
            whynan.precision(path)


@pytest.mark.slow
def test_openvino_agrees_layer_by_layer(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([convolutional(spread=0.2), keras.layers.LayerNormalization()])
    model(keras.Input((8, 8, 3)))
    report = whynan.precision(store(model, tmp_path, "model.keras"), PICTURES, runtime="openvino")
    assert report.verdict == "healthy", str(report)
    assert "OpenVINO" in str(report)
