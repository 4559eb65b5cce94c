"""What the job handles, or throws away, is a warning at most."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import whynan
from conftest import assert_cause
from tensorflow_support import (
    BATCH,
    batches_of,
    dense_network,
    eager,
    spoiled_table,
    table,
)


@pytest.fixture(scope="module")
def model():
    model = dense_network()
    model.compile("sgd", "mse")
    return model


def after_training(model, evaluate):
    model.fit(*table(BATCH), verbose=0)
    evaluate(model)


def filtered(model):
    losses = [model.evaluate(x, y, verbose=0) for x, y in batches_of(*spoiled_table(0))]
    print(np.nanmean(losses))


def probe(model):
    model.test_on_batch(np.full((BATCH, 4), np.nan, np.float32), np.zeros((BATCH, 1), np.float32))


def nothing_is_left_by_the_filter(model):
    losses = [model.evaluate(*spoiled_table(), batch_size=BATCH, verbose=0)]
    print([each for each in losses if np.isfinite(each)])


def used(model):
    print(model.evaluate(*spoiled_table(), batch_size=BATCH, verbose=0))


@pytest.mark.parametrize(("evaluate", "note"), [(filtered, "filters"), (probe, "makes no use")])
def test_it_does_not_stop_even_a_block_that_raises(model, evaluate, note):
    with whynan.watch() as watched:
        after_training(model, evaluate)
    assert [each["role"] for each in watched.report.findings] == ["warning"]
    assert watched.report.verdict == "healthy"
    assert note in str(watched.report)


@pytest.mark.parametrize("evaluate", [nothing_is_left_by_the_filter, used])
def test_what_the_job_does_not_handle_stays_a_cause(model, evaluate):
    assert_cause(lambda: after_training(model, evaluate), "input/non-finite")


@pytest.mark.parametrize("wrap", [tf.function, eager])
def test_an_expected_exception_is_a_warning(wrap):
    weight, caught = tf.Variable(1.0), []

    @wrap
    def step(shift):
        with tf.GradientTape() as tape:
            loss = tf.debugging.check_numerics(tf.sqrt(weight + shift), "loss")
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    with whynan.watch() as watched:
        for shift in (1.0, -9.0, 2.0, -8.0):
            try:
                step(tf.constant(shift))
            except tf.errors.InvalidArgumentError:
                caught.append(shift)
    assert caught == [-9.0, -8.0]
    found = [(each["rule"], each["role"]) for each in watched.report.findings]
    assert (watched.report.verdict, found) == ("healthy", [("domain/negative-argument", "warning")])


def fit_with_a_bad_score(monitor):
    def share(targets, outputs):
        hits = tf.reduce_sum(tf.cast(outputs > 100, tf.float32))
        return hits / hits

    data, model = table(), dense_network()
    model.compile("sgd", "mse", metrics=[share])
    stopper = keras.callbacks.EarlyStopping(monitor, mode="max")
    history = model.fit(*data, validation_data=data, callbacks=[stopper], verbose=0)
    assert np.isnan(history.history["val_share"]).all()


def test_a_side_metric_is_no_cause():
    with whynan.watch() as watched:
        fit_with_a_bad_score("val_loss")
    assert watched.report.verdict == "healthy"


def test_a_score_that_a_callback_acts_on_is_a_cause():
    assert_cause(lambda: fit_with_a_bad_score("val_share"), "empty/zero-count", line="hits / hits")
