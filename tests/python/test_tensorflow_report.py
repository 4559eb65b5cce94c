"""`--on-nan report`: the job goes on untouched, and each cause gets one finding."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import whynan
from conftest import failure_of
from tensorflow_support import (
    BATCH,
    STYLES,
    assert_identical,
    batches_of,
    causes_in,
    dense_network,
    eager,
    keras_fit,
    report_of,
    spoiled_table,
    table,
    tape_loop,
)
from whynan._tensorflow.diagnosis import Diagnosis

QUICK = ("fit", "function", "eager", "session")


@pytest.fixture
def diagnoses(monkeypatch):
    made, run = [], Diagnosis.run
    monkeypatch.setattr(Diagnosis, "run", lambda self: made.append(1) or run(self))
    return made


def normed_network():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((4,)), *layers])


@pytest.mark.parametrize(
    "style", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in STYLES]
)
def test_a_failing_job_is_untouched_and_is_diagnosed_once(style, capfd, diagnoses):
    def train():
        try:
            return STYLES[style](*spoiled_table())
        except tf.compat.v1.train.NanLossDuringTrainingError:
            return []

    assert causes_in(report_of(train, capfd)) == [("input/non-finite", 3)]
    assert len(diagnoses) == 1


def test_the_cause_is_printed_before_the_next_step(capsys):
    said = []

    def batches():
        for batch in batches_of(*spoiled_table()):
            yield batch
            said.append("input/non-finite" in capsys.readouterr().err)

    with whynan.watch("report"):
        tape_loop(dense_network(), batches())
    assert said == [False, False, False, True, False, False]


def test_shuffled_epochs_with_validation_and_a_checkpoint_go_on_alike(capfd, tmp_path):
    def masked_mean(targets, outputs):
        known = tf.cast(targets > 2.5, tf.float32)
        return tf.reduce_mean(outputs**2) + tf.reduce_sum(known) / tf.reduce_sum(known)

    def train():
        model, log = dense_network(), tmp_path / "log.csv"
        model.compile("adam", masked_mean, metrics=["mae"])
        logger = keras.callbacks.CSVLogger(str(log))
        model.fit(*table(), BATCH, 2, verbose=0, callbacks=[logger], validation_split=0.2)
        print(log.read_text())
        assert np.isfinite(model.get_weights()[0]).all()
        return model.get_weights()

    report = report_of(train, capfd)
    assert len(causes_in(report)) == 1
    assert report.findings[0]["where"][-1]["note"] == "again"


def root_steps(weight, optimizer, wrap, *, loss_of, shifts):
    @wrap
    def step(shift):
        with tf.GradientTape() as tape:
            loss = loss_of(weight + shift)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    for shift in shifts:
        step(tf.fill([2], shift))


def root_of(x):
    return tf.reduce_sum(tf.sqrt(x))


def power_of(x):
    return tf.reduce_sum(tf.exp(-x * 100))


@pytest.mark.parametrize("wrap", [tf.function, eager])
@pytest.mark.parametrize("way", ["restored", "replaced"])
def test_a_model_that_is_restored_or_replaced_is_watched_again(way, wrap, capfd):
    def train():
        weight = old = tf.Variable([1.0, 2.0])
        root_steps(old, keras.optimizers.SGD(), wrap, loss_of=root_of, shifts=[1.0, -9.0, 1.0, 1.0])
        if way == "restored":
            weight.assign([1.0, 2.0])
        else:
            weight = tf.Variable([1.0, 2.0])
        root_steps(weight, keras.optimizers.SGD(), wrap, loss_of=power_of, shifts=[-9.0, 1.0])
        return [old, weight]

    expected = [("domain/negative-argument", 1), ("overflow/too-large", 4)]
    assert causes_in(report_of(train, capfd)) == expected


def test_an_optimizer_that_was_not_restored_is_a_consequence(capfd):
    def train():
        weight, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.Adam()
        root_steps(weight, optimizer, tf.function, loss_of=root_of, shifts=[1.0, -9.0])
        weight.assign([1.0, 2.0])
        root_steps(weight, optimizer, tf.function, loss_of=root_of, shifts=[1.0, 1.0])
        return [weight]

    assert causes_in(report_of(train, capfd)) == [("domain/negative-argument", 1)]


def test_a_divergence_has_one_finding(capfd):
    def train():
        inputs, targets = table()
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        keras_fit(model, inputs * 40, targets, epochs=8)
        print(model.evaluate(inputs, targets, verbose=0))
        return model.get_weights()

    assert [rule for rule, _ in causes_in(report_of(train, capfd))] == [
        "divergence/weights-blow-up"
    ]


def test_accumulated_gradients_have_one_finding(capfd):
    def train():
        weight, total = tf.Variable([1.0, 2.0]), 0
        for turn, shift in enumerate([1.0, 1.0, 1.0, -9.0, 1.0, 1.0, 1.0, 1.0, 1.0]):
            with tf.GradientTape() as tape:
                loss = root_of(weight + shift)
            total += tape.gradient(loss, weight)
            if turn % 3 == 2:
                weight.assign_sub(0.1 * total)
                total = 0
        return [weight]

    assert causes_in(report_of(train, capfd)) == [("domain/negative-argument", 1)]


def test_a_loop_that_leaves_out_bad_updates_gets_each_cause(capfd):
    def train():
        weight = tf.Variable([1.0, 2.0])
        for loss_of, shift in [(root_of, -9.0), (root_of, 1.0), (power_of, -9.0), (root_of, 1.0)]:
            with tf.GradientTape() as tape:
                loss = loss_of(weight + shift)
            gradient = tape.gradient(loss, weight)
            if np.isfinite(loss):
                weight.assign_sub(0.1 * gradient)
        return [weight]

    expected = [("domain/negative-argument", 0), ("overflow/too-large", 1)]
    assert causes_in(report_of(train, capfd)) == expected


def test_the_last_good_state_is_saved_and_the_job_is_left_alone(with_options, tmp_path, capfd):
    expected = STYLES["fit"](*(each[: 3 * BATCH] for each in table()))
    path = str(tmp_path / "good.weights.h5")
    with_options(state_path=path)

    def train():
        data, model = spoiled_table(), dense_network()
        keras_fit(model, *data)
        return model.get_weights()

    report_of(train, capfd)
    model = dense_network()
    model.load_weights(path)
    assert_identical(model.get_weights(), expected)


@pytest.mark.parametrize("wrap", [None, tf.function, eager])
def test_stop_leaves_the_model_and_its_statistics_as_they_were(wrap):
    def train(model, *data):
        return tape_loop(model, batches_of(*data), wrap=wrap) if wrap else keras_fit(model, *data)

    good, plain = table(), normed_network()
    train(plain, *(each[: 3 * BATCH] for each in good))
    bad, model = spoiled_table(), normed_network()
    failure_of(lambda: train(model, *bad))
    assert_identical(model.get_weights(), plain.get_weights())
