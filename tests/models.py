"""Models that several tests use."""

import numpy as np

from tests.model_builder import ModelBuilder


def small_cnn(path, seed=0, dress_weights=lambda model, weights: model.constant(weights)):
    """Takes (1, 8, 8, 3). `dress_weights` turns the first filter into a tensor."""
    random = np.random.default_rng(seed)
    model = ModelBuilder()
    x = model.input((1, 8, 8, 3))
    weights = dress_weights(model, random.normal(0, 0.3, (8, 3, 3, 3)))
    x = model.conv(x, weights, random.normal(0, 0.1, 8), activation="RELU")
    y = model.conv(x, random.normal(0, 0.3, (1, 3, 3, 8)), np.zeros(8), depthwise=True)
    x = model.mean(model.op("ADD", [x, y]), [1, 2])
    x = model.dense(x, random.normal(0, 1, (5, 8)), np.zeros(5))
    return model.save(path, [model.softmax(x)])


def chain(path, operators=("NEG",), shape=(1, 4)):
    """Operators of one input and one output, in a row."""
    model = ModelBuilder()
    x = model.input(shape)
    for code in operators:
        x = model.op(code, [x])
    return model.save(path, [x])
