"""A hand-written JAX sweep: `vmap` over learning rates and seeds, `scan` over steps, and a loop over network shapes.

python benchmarks/peer_jax.py DATA_DIRECTORY LEARNING_RATES SEEDS HIDDEN_SHAPES

Requires jax, which is not a dependency of mlplab.
"""

import itertools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

EPOCH_COUNT, BATCH_SIZE = 10, 128


def initialize_layers(key, sizes):
    layer_keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.uniform(layer_key, (fan_in, fan_out), minval=-1) / fan_in**0.5, jnp.zeros(fan_out))
        for layer_key, (fan_in, fan_out) in zip(layer_keys, itertools.pairwise(sizes))
    ]


def forward(layers, inputs):
    for weight, bias in layers[:-1]:
        inputs = jax.nn.relu(inputs @ weight + bias)
    return inputs @ layers[-1][0] + layers[-1][1]


def compute_loss(layers, inputs, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(forward(layers, inputs)), labels[:, None], 1).mean()


def run_trial(sizes, lr, seed, images, labels):
    """Train with AdamW and return the validation accuracy of the best epoch."""
    train_size = len(labels) * 11 // 12

    def run_step(state, rows):
        layers, first_moments, second_moments, step = state
        gradients = jax.grad(compute_loss)(layers, images[rows], labels[rows])
        first_moments = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moments, gradients)
        second_moments = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moments, gradients)

        def update_parameter(p, m, v):
            return p * (1 - 0.01 * lr) - lr * m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8)

        layers = jax.tree.map(update_parameter, layers, first_moments, second_moments)
        return (layers, first_moments, second_moments, step + 1), None

    def run_epoch(state, key):
        order = jax.random.permutation(key, train_size)[: train_size // BATCH_SIZE * BATCH_SIZE]
        state, _ = jax.lax.scan(run_step, state, order.reshape(-1, BATCH_SIZE))
        return state, (forward(state[0], images[train_size:]).argmax(1) == labels[train_size:]).mean()

    init_key, shuffle_key = jax.random.split(jax.random.key(seed))
    layers = initialize_layers(init_key, sizes)
    zeros = jax.tree.map(jnp.zeros_like, layers)
    _, accuracies = jax.lax.scan(run_epoch, (layers, zeros, zeros, 1.0), jax.random.split(shuffle_key, EPOCH_COUNT))
    return accuracies.max()


if __name__ == "__main__":
    data_directory, *list_arguments = sys.argv[1:]
    learning_rates, seeds, shapes = (json.loads(f"[{argument}]") for argument in list_arguments)
    raw_directory = Path(data_directory, "MNIST", "raw")
    images = jnp.asarray(np.fromfile(raw_directory / "train-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 784))
    labels = jnp.asarray(np.fromfile(raw_directory / "train-labels-idx1-ubyte", np.uint8, offset=8), jnp.int32)

    grid = [jnp.array(axis) for axis in zip(*itertools.product(learning_rates, seeds))]
    run_trials = jax.jit(jax.vmap(run_trial, (None, 0, 0, None, None)), static_argnums=0)
    results = [run_trials((784, *shape, 10), *grid, (images / 255 - 0.1307) / 0.3081, labels) for shape in shapes]
    print("backend", jax.default_backend())
    print("val/acc", max(float(accuracies.max()) for accuracies in results))
