"""Tensor-parallel test models, `model(layers, x, extra)`: handwritten and seeded random ones."""

import random

from torch.nn import functional

from tests.compilation.sharded import HIDDEN_SIZE, add_norm, attention, rms_norm


def moe_model(layers, x, extra, epsilon=1e-6, deepstack=False):
    residual = layers.project(x)
    x = rms_norm(residual, layers.gamma, epsilon)
    for _ in range(3):
        x, residual = add_norm(layers.project(attention(x)), residual, layers.gamma, epsilon)
        x = layers.experts(x)
        x, residual = add_norm(x + extra if deepstack else x, residual, layers.gamma, epsilon)
    return x


def dense_model(layers, x, extra):
    residual = layers.project(x)
    x = rms_norm(residual, layers.gamma, 1e-6)
    for _ in range(2):
        x, residual = add_norm(layers.project(attention(x)), residual, layers.gamma, 1e-6)
        x, residual = add_norm(layers.project(x), residual, layers.gamma, 1e-6)
    return x


STEPS = [
    *[lambda layers, a, b: [layers.project(a)]] * 3,
    *[lambda layers, a, b: [layers.experts(a)]] * 2,
    *[lambda layers, a, b: list(add_norm(a, b, layers.gamma, 1e-3))[::-1]] * 3,
    *[lambda layers, a, b: [attention(a)]] * 2,
    lambda layers, a, b: [rms_norm(a, layers.gamma, 1e-3)],
    lambda layers, a, b: [a + b],
    lambda layers, a, b: [a * 0.5 + layers.beta],
    lambda layers, a, b: [(a.double() * b.sigmoid()).float()],
    lambda layers, a, b: [a - b.mean(-1, keepdim=True)],
    lambda layers, a, b: [a.view(-1, 2, HIDDEN_SIZE // 2).tanh().view(-1, HIDDEN_SIZE)],
    lambda layers, a, b: [(a[None] + b)[0]],
    lambda layers, a, b: [a.view(-1, HIDDEN_SIZE)],
    lambda layers, a, b: [functional.layer_norm(a, [HIDDEN_SIZE], layers.gamma, layers.beta, 1e-3)],
    # These mix tokens, differ between ranks, or write in place.
    lambda layers, a, b: [a - b.mean(0)],
    lambda layers, a, b: [a.flip(0)],
    lambda layers, a, b: [layers.partial(a)],
    lambda layers, a, b: [a.roll(layers.rank + 1, 1)],
    lambda layers, a, b: [a.mul_(0.5)],
    lambda layers, a, b: [a.add_(b.cos())],
]


def create_random_model(seed, choices=STEPS):
    rng = random.Random(seed)
    steps = [(rng.choice(choices), rng.choice([1, 1, 1, 2]), rng.randint(1, 4)) for _ in range(14)]
    also_returned = rng.choice([1, 1, 2, 3, 6])

    def model(layers, x, extra):
        values = [extra.clone(), layers.project(extra), x.clone(), layers.project(x)]
        for step, first, second in steps:
            values += step(layers, values[-first], values[-second])
        return values[-1], values[-also_returned]

    return model
