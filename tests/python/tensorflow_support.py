"""Small data and models for the tests of the TensorFlow adapter."""

import random

import keras
import numpy as np
import tensorflow as tf

import whynan
from conftest import assert_cause

BATCH = 8


def table(samples=48):
    keras.utils.set_random_seed(0)
    inputs = np.random.default_rng(0).normal(size=(samples, 4)).astype(np.float32)
    return inputs, inputs.sum(1, keepdims=True)


def dense_network(outputs=1):
    layers = [
        keras.layers.Dense(6, activation="tanh", name="hidden"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(outputs, name="head"),
    ]
    return keras.Sequential([keras.Input((4,)), *layers], name="net")


def keras_fit(model, *data, loss="mse", optimizer="sgd", callbacks=(), epochs=1, **options):
    model.compile(optimizer, loss, **options)
    size = None if isinstance(data[0], tf.data.Dataset) else BATCH
    return model.fit(
        *data, batch_size=size, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks)
    )


def batches_of(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH)


def tape_loop(model, batches, loss_of=keras.losses.MeanSquaredError(), wrap=tf.function):  # noqa: B008
    optimizer = keras.optimizers.SGD(0.01, momentum=0.5)

    @wrap
    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = loss_of(targets, model(inputs, training=True))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    for batch in batches:
        step(*batch)


def session_loop(inputs, targets, loss_of=None, *, is_resource=False):
    """Returns the trained weights."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        v1.set_random_seed(0)
        x, y = v1.data.make_one_shot_iterator(batches_of(inputs, targets)).get_next()
        with v1.variable_scope("head", use_resource=is_resource):
            kernel = v1.get_variable("kernel", initializer=tf.fill([4, 1], 0.1))
            outputs = tf.matmul(x, kernel)
        loss = (loss_of or v1.losses.mean_squared_error)(y, outputs)
        train = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_or_create_global_step())
        with v1.train.MonitoredTrainingSession(hooks=[v1.train.NanTensorHook(loss)]) as session:
            for _ in range(len(inputs) // BATCH):
                session.run(train)
            return [session._tf_sess().run(kernel)]


def eager(function):
    return function


def compiled(function):
    return tf.function(function, jit_compile=True)


def trained(loop):
    def train(inputs, targets):
        model = dense_network()
        loop(model, inputs, targets)
        return model.get_weights()

    return train


# Each trains on two arrays, and returns the weights.
STYLES = {
    "fit": trained(keras_fit),
    "fit-looped": trained(lambda m, *data: keras_fit(m, batches_of(*data), steps_per_execution=4)),
    "fit-eager": trained(lambda m, *data: keras_fit(m, *data, run_eagerly=True)),
    "function": trained(lambda m, *data: tape_loop(m, batches_of(*data))),
    "xla": trained(lambda m, *data: tape_loop(m, batches_of(*data), wrap=compiled)),
    "eager": trained(lambda m, *data: tape_loop(m, batches_of(*data), wrap=eager)),
    "session": session_loop,
    "session-resource": lambda *data: session_loop(*data, is_resource=True),
}


def spoiled_table(sample=27):
    inputs, targets = table()
    inputs[sample, 2] = np.nan
    return inputs, targets


def assert_identical(weights, others):
    assert [each.tobytes() for each in weights] == [each.tobytes() for each in others]


def report_of(train, capfd):
    """Under `report`, `train` prints, returns and draws what it does in a plain run."""
    __tracebackhide__ = True

    def outcome():
        keras.utils.set_random_seed(0)
        results = [np.asarray(each).tobytes() for each in train()]
        draws = random.random(), np.random.rand(), float(tf.random.normal(()))
        return results, draws, capfd.readouterr().out

    capfd.readouterr()
    plain = outcome()
    with whynan.watch("report") as watched:
        assert outcome() == plain
    return watched.report


def causes_in(report):
    return [(f["rule"], f["where"][0]["step"]) for f in report.findings if f["role"] != "warning"]


def assert_cured(train, rule, **expected):
    """Returns the verified fix."""
    __tracebackhide__ = True
    finding = assert_cause(train, rule, **expected)
    assert finding["fixes"][0]["verified"], finding
    return finding["fixes"][0]
