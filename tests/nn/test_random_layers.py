"""What is random in `nn` draws other numbers than PyTorch, so distributions are compared."""

import numpy as np
import pytest
import torch
from support import assert_same, normal

import tcompile
from tcompile import nn


def assert_alike(code, xp_input):
    def quantiles(xp):
        xp.manual_seed(0)
        values = (
            eval(code, {"nn": xp.nn, "F": xp.nn.functional, "x": xp_input(xp)}).detach().numpy()
        )
        return np.append(np.quantile(values, [0.02, 0.15, 0.45, 0.85, 0.98]), values.std())

    expected = quantiles(torch)
    np.testing.assert_allclose(quantiles(tcompile), expected, atol=0.1 * expected[-1])


@pytest.mark.parametrize(
    "code",
    [
        "nn.init.xavier_uniform_(x, 2)",
        "nn.init.xavier_normal_(x)",
        "nn.init.kaiming_uniform_(x, 0.5)",
        "nn.init.kaiming_normal_(x, mode='fan_out', nonlinearity='relu')",
        "nn.init.trunc_normal_(x, 1, 2, 0, 5)",
        "nn.init.trunc_normal_(x, std=0.02)",
        "nn.init.orthogonal_(x, 3)",
        "nn.init.sparse_(x.flatten(1), 0.3)",
        "nn.Conv2d(40, 300, 3, groups=2).weight",
        "nn.ConvTranspose1d(300, 40, 3).weight",
        "nn.Bilinear(20, 40, 50).weight",
        "nn.Embedding(200, 200).weight",
        "nn.LSTM(200, 50).weight_ih_l0",
        "nn.MultiheadAttention(128, 2).in_proj_weight",
        "nn.Transformer(64, 2, 1, 1, 512).decoder.layers[0].linear1.weight",
    ],
)
def test_initial_values(code):
    assert_alike(code, lambda xp: xp.empty(100, 40, 3, 3))


RANDOM = [
    *[
        f"F.{name}(x, 0.3, True)"
        for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
    ],
    "F.dropout1d(x.flatten(2), 0.3)",
    "F.rrelu(x, 0.1, 0.9, True)",
    "F.gumbel_softmax(x, 2)",
    "F.gumbel_softmax(x, hard=True, dim=2)",
]


@pytest.mark.parametrize("code", RANDOM)
def test_noise(code):
    assert_alike(code, lambda xp: normal(xp, 2000, 10, 3, 2))


@pytest.mark.parametrize("code", RANDOM)
def test_one_seed_gives_the_same_noise_compiled(code):
    def outcome(function):
        x = normal(tcompile, 4, 3, 3, 2, grad=True)
        tcompile.manual_seed(1)
        results = [function(x) for _ in range(3)]
        return results, tcompile.autograd.grad(results[2].square().sum(), x)

    function = eval(f"lambda x: {code}", {"F": nn.functional})
    assert_same(
        outcome(tcompile.compile(function, backend="numpy", fullgraph=True)), outcome(function)
    )


def test_channel_dropout_takes_whole_channels():
    sums = nn.Dropout2d()(tcompile.ones(8, 8, 3, 3)).sum((2, 3))
    assert set(sums.flatten().tolist()) == {0, 18}


@pytest.mark.parametrize("shape", [(3, 5), (6, 2, 2)])
def test_orthogonal(shape):
    matrix = nn.init.orthogonal_(tcompile.empty(shape), 2).flatten(1).numpy()
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


def test_identities():
    def made(xp):
        return xp.nn.init.dirac_(xp.empty(6, 2, 3, 2), 2), xp.nn.init.eye_(xp.empty(2, 3))

    assert_same(made(tcompile), made(torch))
