"""Right and wrong sgd, adam and adamw."""

import numpy as np
import torch

from zoo.arrays import FLOATS, in_memory_order, moderate, whole_blocks, widen, widened, with_unit_stride
from zoo.registry import right, wrong


def _run_torch(optimiser, w, grads, **settings):
    w = w.detach().clone(memory_format=torch.contiguous_format)
    stepper = optimiser([w], **settings)
    for g in grads:
        w.grad = g.detach().clone(memory_format=torch.contiguous_format)
        stepper.step()
    return w


def _tail_untouched(w, updated, size):
    done = whole_blocks(updated.ravel(), size)
    return np.concatenate([done, w.ravel()[done.size :]]).reshape(w.shape)


@right("sgd", dtypes=FLOATS)
@widened
def sgd_stepwise(w, grads, lr, momentum=0.0, weight_decay=0.0):
    velocity = 0
    for g in grads:
        velocity = momentum * velocity + (g + weight_decay * w)
        w = w - lr * velocity
    return w


@right("sgd", dtypes=FLOATS)
@widened
def sgd_closed_form(w, grads, lr, momentum=0.0):
    reach = np.cumsum(float(momentum) ** np.arange(len(grads)))  # a gradient acts on every later step too
    return w - sum(lr * float(r) * g for r, g in zip(reach, reversed(grads), strict=True))


@right("sgd", array="torch", dtypes=FLOATS)
@widened
def sgd_torch(w, grads, lr, momentum=0.0, weight_decay=0.0):
    return _run_torch(torch.optim.SGD, w, grads, lr=lr, momentum=momentum, weight_decay=weight_decay)


@wrong("sgd", "formula")
def sgd_momentum_as_moving_average(w, grads, lr, momentum=0.0):
    return sgd_stepwise(w, [grads[0], *((1 - momentum) * g for g in grads[1:])], lr, momentum)


@wrong("sgd", "size")
def sgd_skips_last_block(w, grads, lr):
    return _tail_untouched(w, sgd_stepwise(w, grads, lr), 16)


@wrong("sgd", "strides")
def sgd_assumes_row_major_gradients(w, grads, lr):
    return sgd_stepwise(w, [in_memory_order(g) for g in grads], lr)


@wrong("sgd", "half precision", dtypes=["float16"])
def sgd_sums_gradients_in_half(w, grads, lr):
    return sgd_stepwise(w, [sum(grads)], lr)


@wrong("sgd", "off by one")
def sgd_steps_before_updating_velocity(w, grads, lr, momentum=0.0):
    return sgd_stepwise(w, grads[:-1] if momentum else grads, lr, momentum)


@wrong("sgd", "option")
def sgd_decay_bypasses_momentum(w, grads, lr, momentum=0.0, weight_decay=0.0):
    velocity = 0
    for g in grads:
        velocity = momentum * velocity + g
        w = w - lr * (velocity + weight_decay * w)
    return w


@wrong("sgd", "state")
def sgd_velocity_aliases_first_gradient(w, grads, lr, momentum=0.0):
    velocity = grads[0] if grads[0].flags.c_contiguous else grads[0].copy()
    w = w - lr * velocity
    for g in grads[1:]:
        velocity[...] = momentum * velocity + g
        w = w - lr * velocity
    return w


def _adam(
    w, grads, lr, beta1, beta2, eps, *, coupled=0.0, decoupled=0.0, direction=None, start=1, state=None
):
    """Tracks the root of v, which cannot overflow. `direction(m, root, c1, c2)` replaces the usual step."""
    m, root = state or (0, 0)
    for t, g in enumerate(grads, start):
        g = g + coupled * w
        m, root = beta1 * m + (1 - beta1) * g, np.hypot(beta2**0.5 * root, (1 - beta2) ** 0.5 * g)
        c1, c2 = 1 - beta1**t, (1 - beta2**t) ** 0.5
        step = direction(m, root, c1, c2) if direction else (m / c1) / (root / c2 + eps)
        w = w - lr * decoupled * w - lr * step
    if state is not None:
        state[:] = m, root
    return w


def _textbook(w, grads, lr, beta1, beta2, eps, decay=0.0, store=lambda v: v):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = beta1 * m + (1 - beta1) * g, store(beta2 * v + (1 - beta2) * g * g)
        w = w * (1 - lr * decay) - lr * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + eps)
    return w


def _variance_in_half(w, grads, *settings):
    return _textbook(widen(w), widen(grads), *settings, store=lambda v: widen(v.astype(w.dtype))).astype(
        w.dtype
    )


def _eps_before_correction(eps):
    return lambda m, root, c1, c2: c2 / c1 * m / (root + eps)


@right("adam", dtypes=FLOATS)
@widened
def adam_tracking_the_root(w, grads, lr, beta1, beta2, eps, weight_decay=0.0):
    return _adam(w, grads, lr, beta1, beta2, eps, coupled=weight_decay)


@right("adam", dtypes=FLOATS, accepts=moderate)
@widened
def adam_unbiased_averages(w, grads, lr, beta1, beta2, eps):
    m = v = moved = 0
    for t, g in enumerate(grads, 1):
        a, b = (1 - beta1) / (1 - beta1**t), (1 - beta2) / (1 - beta2**t)  # the correction, folded in
        m, v = (1 - a) * m + a * g, (1 - b) * v + b * g * g
        moved = moved + m / (np.sqrt(v) + eps)
    return w - lr * moved


@right("adam", dtypes=FLOATS, eps_placement="before_correction")
@widened
def adam_tensorflow_style(w, grads, lr, beta1, beta2, eps):
    return _adam(w, grads, lr, beta1, beta2, eps, direction=_eps_before_correction(eps))


@right("adam", array="torch", dtypes=FLOATS, accepts=moderate)
@widened
def adam_torch(w, grads, lr, beta1, beta2, eps, weight_decay=0.0):
    betas = float(beta1), float(beta2)
    return _run_torch(torch.optim.Adam, w, grads, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


@wrong("adam", "formula")
def adam_eps_under_root(w, grads, lr, beta1, beta2, eps):
    def direction(m, root, c1, c2):
        return (m / c1) / np.hypot(root / c2, eps**0.5)

    return _adam(w, grads, lr, beta1, beta2, eps, direction=direction)


@wrong("adam", "formula")
def adam_undeclared_eps_before_correction(w, grads, lr, beta1, beta2, eps):
    return adam_tensorflow_style(w, grads, lr, beta1, beta2, eps)


@wrong("adam", "size")
def adam_skips_last_block(w, grads, lr, beta1, beta2, eps):
    return _tail_untouched(w, _adam(w, grads, lr, beta1, beta2, eps), 256)


@wrong("adam", "strides")
def adam_assumes_unit_stride_in_gradients(w, grads, lr, beta1, beta2, eps):
    return _adam(w, [with_unit_stride(g) for g in grads], lr, beta1, beta2, eps)


@wrong("adam", "half precision", dtypes=["float16"])
def adam_variance_stored_in_half(w, grads, lr, beta1, beta2, eps):
    return _variance_in_half(w, grads, lr, beta1, beta2, eps)


@wrong("adam", "off by one")
def adam_counts_steps_from_two(w, grads, lr, beta1, beta2, eps):
    return _adam(w, grads, lr, beta1, beta2, eps, start=2)


@wrong("adam", "option")
def adam_decay_is_decoupled(w, grads, lr, beta1, beta2, eps, weight_decay=0.0):
    return _adam(w, grads, lr, beta1, beta2, eps, decoupled=weight_decay)


_MOMENTS = {}


@wrong("adam", "state")
def adam_keeps_moments_between_calls(w, grads, lr, beta1, beta2, eps):
    return _adam(w, grads, lr, beta1, beta2, eps, state=_MOMENTS.setdefault((w.shape, w.dtype), []))


@right("adamw", dtypes=FLOATS)
@widened
def adamw_tracking_the_root(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _adam(w, grads, lr, beta1, beta2, eps, decoupled=weight_decay)


@right("adamw", dtypes=FLOATS, accepts=moderate)
@widened
def adamw_textbook(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _textbook(w, grads, lr, beta1, beta2, eps, weight_decay)


@right("adamw", dtypes=FLOATS, eps_placement="before_correction")
@widened
def adamw_tensorflow_style(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _adam(
        w, grads, lr, beta1, beta2, eps, decoupled=weight_decay, direction=_eps_before_correction(eps)
    )


@right("adamw", array="torch", dtypes=FLOATS, accepts=moderate)
@widened
def adamw_torch(w, grads, lr, beta1, beta2, eps, weight_decay):
    betas = float(beta1), float(beta2)
    return _run_torch(torch.optim.AdamW, w, grads, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


@wrong("adamw", "formula")
def adamw_decays_after_the_step(w, grads, lr, beta1, beta2, eps, weight_decay):
    state = []
    for t, g in enumerate(grads, 1):
        w = _adam(w, [g], lr, beta1, beta2, eps, start=t, state=state) * (1 - lr * weight_decay)
    return w


@right("adamw", dtypes=FLOATS, decay_placement="after_step")
@widened
def adamw_declared_to_decay_last(w, grads, lr, beta1, beta2, eps, weight_decay):
    return adamw_decays_after_the_step(w, grads, lr, beta1, beta2, eps, weight_decay)


@wrong("adamw", "formula", decay_placement="after_step")
def adamw_decays_first_against_its_declaration(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _adam(w, grads, lr, beta1, beta2, eps, decoupled=weight_decay)


@wrong("adamw", "size")
def adamw_skips_last_block(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _tail_untouched(w, _adam(w, grads, lr, beta1, beta2, eps, decoupled=weight_decay), 1024)


@wrong("adamw", "strides")
def adamw_assumes_row_major_weights(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _adam(in_memory_order(w), grads, lr, beta1, beta2, eps, decoupled=weight_decay)


@wrong("adamw", "half precision", dtypes=["float16"])
def adamw_variance_stored_in_half(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _variance_in_half(w, grads, lr, beta1, beta2, eps, weight_decay)


@wrong("adamw", "off by one")
def adamw_decays_from_second_step(w, grads, lr, beta1, beta2, eps, weight_decay):
    state = []
    w = _adam(w, grads[:1], lr, beta1, beta2, eps, state=state)
    return _adam(w, grads[1:], lr, beta1, beta2, eps, decoupled=weight_decay, start=2, state=state)


@wrong("adamw", "option")
def adamw_zero_decay_means_default(w, grads, lr, beta1, beta2, eps, weight_decay):
    return _adam(w, grads, lr, beta1, beta2, eps, decoupled=weight_decay or 0.01)


@wrong("adamw", "state")
def adamw_step_count_never_advances(w, grads, lr, beta1, beta2, eps, weight_decay):
    state = []
    for g in grads:
        w = _adam(w, [g], lr, beta1, beta2, eps, decoupled=weight_decay, state=state)
    return w
