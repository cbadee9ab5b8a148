"""Right and wrong losses and gradients of an Elman network."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from scipy.special import expit, log_softmax

from zoo.filters import ALL_DTYPES, as_if_contiguous
from zoo.registry import right, wrong

# Each activation, and its slope in terms of its output.
ACTIVATIONS = {
    "tanh": (np.tanh, lambda h: 1 - h * h),
    "sigmoid": (expit, lambda h: h * (1 - h)),
    "relu": (lambda a: np.maximum(a, 0), lambda h: h > 0),
}


class Bptt:
    """Backpropagation through time by hand, in steps that a subclass can get wrong one at a time."""

    def __init__(self, activation="tanh", truncate=None, detach_every=None):
        self.activate, self.slope = ACTIVATIONS[activation]
        self.truncate, self.detach_every = truncate, detach_every

    def __call__(self, params, tokens):
        dtype = params["h0"].dtype
        p = {name: value.astype(np.promote_types(dtype, np.float32)) for name, value in params.items()}
        inputs, targets = np.asarray(tokens[:-1]), np.asarray(tokens[1:])
        x = p["embedding"][inputs]
        states = self.states(p, x)
        loss, d_logits = self.head(states[1:] @ p["output"].T, targets)
        d_pre, d_h0 = self.backward(d_logits @ p["output"], self.slope(states[1:]), p["w_hidden"])
        grads = {
            "embedding": self.scatter(np.zeros_like(p["embedding"]), inputs, d_pre @ p["w_input"]),
            "w_input": d_pre.T @ x,
            "w_hidden": d_pre.T @ self.previous(states),
            "bias": d_pre.sum(0),
            "output": d_logits.T @ states[1:],
            "h0": d_h0,
        }
        return loss.astype(dtype), {name: grad.astype(dtype) for name, grad in grads.items()}

    def states(self, p, x):
        states = [p["h0"]]
        for drive in x @ p["w_input"].T + p["bias"]:
            states.append(self.activate(p["w_hidden"] @ states[-1] + drive))
        return np.stack(states)

    def log_probs(self, logits):
        return log_softmax(logits, axis=-1)

    def head(self, logits, targets):
        log_p, chosen = self.log_probs(logits), (np.arange(len(targets)), targets)
        d_logits = np.exp(log_p)
        d_logits[chosen] -= 1
        return -log_p[chosen].mean(), d_logits / len(targets)

    def backward(self, d_states, slopes, w_hidden):
        d_pre, carry = np.zeros_like(d_states), np.zeros_like(d_states[0])
        if self.truncate:  # every term moves one step back at once
            for _ in range(min(self.truncate, len(d_pre))):
                step = d_states * slopes[: len(d_states)]
                d_pre[: len(step)] += step
                carry += step[0] @ w_hidden
                d_states = step[1:] @ w_hidden
            return d_pre, carry
        for t in reversed(range(len(d_pre))):
            d_pre[t] = (d_states[t] + carry) * slopes[t]
            detached = self.detach_every and t and t % self.detach_every == 0
            carry = 0 if detached else d_pre[t] @ w_hidden
        return d_pre, carry

    def previous(self, states):
        return states[:-1]

    def scatter(self, table, ids, rows):
        np.add.at(table, ids, rows)
        return table


@right("rnn", dtypes=ALL_DTYPES)
def bptt_tanh(params, tokens):
    return Bptt()(params, tokens)


@right("rnn", activation="sigmoid")
def bptt_sigmoid(params, tokens):
    return Bptt("sigmoid")(params, tokens)


@right("rnn", activation="relu", truncate=3)
def bptt_relu_truncated(params, tokens):
    return Bptt("relu", truncate=3)(params, tokens)


@right("rnn", truncate=1)
def bptt_one_step(params, tokens):
    return Bptt(truncate=1)(params, tokens)


@right("rnn", detach_every=4)
def bptt_in_segments(params, tokens):
    return Bptt(detach_every=4)(params, tokens)


def _torch_widened(params):
    return {name: value.to(torch.promote_types(value.dtype, torch.float32)) for name, value in params.items()}


def _torch_step(p, h, token, activate):
    return activate(p["w_hidden"] @ h + p["w_input"] @ p["embedding"][token] + p["bias"])


def _torch_loss(p, states, tokens):
    return torch.nn.functional.cross_entropy(states @ p["output"].T, tokens[1:].long())


def _torch_unrolled(params, tokens, activate, detach_every=None):
    p, states = _torch_widened(params), []
    h = p["h0"]
    for t, token in enumerate(tokens[:-1].tolist(), start=1):
        states.append(_torch_step(p, h, token, activate))
        h = states[-1].detach() if detach_every and t % detach_every == 0 else states[-1]
    return _torch_loss(p, torch.stack(states), tokens).to(params["h0"].dtype)


@right("rnn", array="torch", activation="sigmoid", detach_every=3, dtypes=ALL_DTYPES)
def torch_loop_detaching(params, tokens):
    return _torch_unrolled(params, tokens, torch.sigmoid, detach_every=3)


@right("rnn", array="torch", truncate=2)
def torch_replays_each_window(params, tokens):
    p, ids, states = _torch_widened(params), tokens.tolist(), []
    for t in range(len(ids) - 1):
        h = p["h0"] if t < 2 else states[t - 2].detach()
        for token in ids[max(t - 1, 0) : t + 1]:
            h = _torch_step(p, h, token, torch.tanh)
        states.append(h)
    return _torch_loss(p, torch.stack(states), tokens).to(params["h0"].dtype)


@right("rnn", array="torch", activation="relu")
def torch_module_with_gradients(params, tokens):
    p = {name: value.detach().clone().requires_grad_() for name, value in params.items()}
    hidden, width = p["w_input"].shape
    layer = torch.nn.RNN(width, hidden, nonlinearity="relu", device="meta")
    tensors = {
        "weight_ih_l0": p["w_input"],
        "weight_hh_l0": p["w_hidden"],
        "bias_ih_l0": p["bias"],
        "bias_hh_l0": torch.zeros_like(p["bias"]),
    }
    with torch.enable_grad():
        inputs = p["embedding"][tokens[:-1].long()], p["h0"][None]
        loss = _torch_loss(p, torch.func.functional_call(layer, tensors, inputs)[0], tokens)
        return loss.detach(), dict(zip(p, torch.autograd.grad(loss, list(p.values())), strict=True))


@jax.jit(static_argnums=(2, 3))
def _jax_loss(p, tokens, activate, detach_every):
    def step(h, inputs):
        t, token = inputs
        if detach_every:
            h = jnp.where((t > 0) & (t % detach_every == 0), jax.lax.stop_gradient(h), h)
        h = activate(p["w_hidden"] @ h + p["w_input"] @ p["embedding"][token] + p["bias"])
        return h, jax.nn.log_softmax(p["output"] @ h)

    steps = jnp.arange(len(tokens) - 1)
    _, log_p = jax.lax.scan(step, p["h0"], (steps, tokens[:-1]))
    return -log_p[steps, tokens[1:]].mean()


@right("rnn", array="jax")
def jax_scan(params, tokens):
    return _jax_loss(params, tokens, jnp.tanh, None)


@right("rnn", array="jax", activation="relu", detach_every=2)
def jax_scan_with_gradients(params, tokens):
    return jax.value_and_grad(_jax_loss)(params, tokens, jax.nn.relu, 2)


@wrong("rnn", "formula")
def slope_applies_tanh_twice(params, tokens):
    network = Bptt()
    network.slope = lambda h: 1 - np.tanh(h) ** 2
    return network(params, tokens)


@wrong("rnn", "size")
def silently_truncates_after_16_steps(params, tokens):
    return Bptt(truncate=16)(params, tokens)


@wrong("rnn", "strides")
def recurrent_weights_read_without_strides(params, tokens):
    return Bptt()(params | {"w_hidden": as_if_contiguous(params["w_hidden"])}, tokens)


@wrong("rnn", "mask", array="torch")
def averages_over_tokens_not_predictions(params, tokens):
    return _torch_unrolled(params, tokens, torch.tanh) * (len(tokens) - 1) / len(tokens)


@wrong("rnn", "cancellation")
def logarithm_of_a_floored_softmax(params, tokens):
    class Faulty(Bptt):
        def log_probs(self, logits):
            return np.log(np.exp(super().log_probs(logits)) + 1e-12)

    return Faulty()(params, tokens)


@wrong("rnn", "half precision")
def states_saved_in_float16(params, tokens):
    class Faulty(Bptt):
        def previous(self, states):
            return states[:-1].astype(np.float16)

    return Faulty()(params, tokens)


@wrong("rnn", "off by one", truncate=3)
def truncates_one_step_late(params, tokens):
    return Bptt(truncate=4)(params, tokens)


@wrong("rnn", "option", array="torch", activation="relu", truncate=3)
def detaches_instead_of_truncating(params, tokens):
    return _torch_unrolled(params, tokens, torch.relu, detach_every=3)


@wrong("rnn", "axis", activation="sigmoid")
def backward_pass_misses_a_transpose(params, tokens):
    class Faulty(Bptt):
        def backward(self, d_states, slopes, w_hidden):
            return super().backward(d_states, slopes, w_hidden.T)

    return Faulty("sigmoid")(params, tokens)


@wrong("rnn", "state", detach_every=4)
def gradient_assumes_a_zero_initial_state(params, tokens):
    class Faulty(Bptt):
        def previous(self, states):
            return np.concatenate([np.zeros_like(states[:1]), states[1:-1]])

    return Faulty(detach_every=4)(params, tokens)


@wrong("rnn", "backward")
def repeated_ids_overwrite_their_gradient(params, tokens):
    class Faulty(Bptt):
        def scatter(self, table, ids, rows):
            table[ids] += rows
            return table

    return Faulty()(params, tokens)


_LAST_GRADIENTS = {}


@wrong("rnn", "state")
def gradients_are_not_zeroed_between_calls(params, tokens):
    loss, grads = Bptt()(params, tokens)
    key = (*(tensor.tobytes() for tensor in params.values()), tokens.tobytes())
    _LAST_GRADIENTS[key] = grads["bias"] = grads["bias"] + _LAST_GRADIENTS.get(key, 0)
    return loss, grads
