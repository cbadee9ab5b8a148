"""check_gradient passes right gradients, names wrong ones, and says when it cannot tell."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import lmcheck
import lmref
from lmref.models import Alphabet
from lmref.neural import ElmanRNN

TOKENS = np.arange(30) * 7 % 5


def verdicts(function, params, **options):
    return {
        result.subject: result.status
        for result in lmcheck.check_gradient(function, params, **options).results
    }


def rnn_params(seed=0, dtype="float64"):
    return ElmanRNN.random(Alphabet("abcde"), seed=seed, dtype=dtype).params


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_right_gradient_never_fails(seed, activation, dtype):
    found = verdicts(
        partial(lmref.rnn, tokens=TOKENS, activation=activation), rnn_params(seed, dtype), seed=seed
    )
    assert set(found.values()) <= ({"passed"} if dtype == "float64" else {"passed", "inconclusive"})


@pytest.mark.parametrize("name", ["embedding", "w_hidden", "bias", "output"])
def test_an_error_of_one_in_a_million_names_its_tensor(name):
    def slightly_wrong(params):
        loss, grads = lmref.rnn(params, TOKENS)
        return loss, grads | {name: grads[name] * (1 + 1e-6)}

    assert [
        tensor for tensor, status in verdicts(slightly_wrong, rnn_params()).items() if status == "failed"
    ] == [name]


def test_the_rnn_kind_catches_one_in_a_billion():
    def slightly_wrong(params, tokens):
        loss, grads = lmref.rnn(params, tokens)
        return loss, grads | {"w_hidden": grads["w_hidden"] * (1 + 1e-9)}

    assert "wrong: w_hidden" in lmcheck.check(slightly_wrong, "rnn", dtypes=["float64"]).results[0].message


@pytest.mark.parametrize("scale", [1e-6, 1, 1e5])
def test_the_step_follows_the_scale(scale):
    def loss(p):
        return np.sin(p["w"] / scale).sum(), {"w": np.cos(p["w"] / scale) / scale}

    assert verdicts(loss, {"w": scale * np.arange(1.0, 5)}) == {"w": "passed"}


def test_a_kink_is_inconclusive():
    report = lmcheck.check_gradient(
        lambda p: (np.maximum(p["w"], 0).sum(), {"w": 1.0 * (p["w"] > 0)}), {"w": np.zeros(3)}
    )
    assert (report.results[0].status, report.ok) == ("inconclusive", False)
    assert "kink" in report.results[0].message


def test_a_coarse_precision_is_inconclusive():
    def loss(p):
        return np.float16(1000) + p["w"].sum() / np.float16(1000), {"w": np.full(3, 1e-3, "float16")}

    assert verdicts(loss, {"w": np.ones(3, "float16")}) == {"w": "inconclusive"}


@pytest.mark.parametrize("grads", [{}, {"w": np.ones(2)}, {"w": np.full(3, np.nan)}, {"w": np.zeros(3)}])
def test_a_missing_misshapen_or_zero_gradient_fails(grads):
    assert verdicts(lambda p: (p["w"].sum(), grads), {"w": np.ones(3)}) == {"w": "failed"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("margin", [1, 8, 10, 12, 15, 20, 30, 35, 40])
def test_a_loss_that_is_all_cancellation_never_fails(margin, dtype):
    def confident(p):
        loss = torch.nn.functional.cross_entropy(p["w"], torch.tensor(0))
        return loss, {"w": torch.autograd.grad(loss, p["w"])[0]}

    params = {"w": torch.nn.Parameter(torch.tensor([margin, 0, 0], dtype=dtype))}
    found = {verdicts(confident, params, seed=seed)["w"] for seed in range(10)}
    assert found <= ({"passed"} if margin == 1 else {"passed", "inconclusive"})


def test_a_gradient_for_an_unused_tensor_fails():
    assert verdicts(lambda p: (2.5, {"w": np.ones(3)}), {"w": np.ones(3)}) == {"w": "failed"}


def test_a_kink_in_one_entry_is_inconclusive():
    found = verdicts(lambda p: (np.abs(p["w"]).sum(), {"w": np.sign(p["w"])}), {"w": np.array([0.0, 1, -1])})
    assert found == {"w": "inconclusive"}


def test_a_step_out_of_the_domain_is_shortened():
    found = verdicts(lambda p: (sum(map(math.log, p["w"])), {"w": 1 / p["w"]}), {"w": np.array([1e-4, 1, 5])})
    assert found == {"w": "passed"}
