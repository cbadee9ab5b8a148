"""JAX's own functions."""

from functools import partial
from typing import Any

import jax
import jax.scipy.special

from lmcheck.adapters.marks import subject
from lmcheck.adapters.packs import EVERY_DTYPE

own = partial(subject, array="jax", dtypes=EVERY_DTYPE)
# One compilation for each shape, in place of one for each operation.
compiled = partial(jax.jit, static_argnames="axis")

softmax = own("softmax", name="jax.nn.softmax")(compiled(jax.nn.softmax))
log_softmax = own("log_softmax", name="jax.nn.log_softmax")(compiled(jax.nn.log_softmax))
logsumexp = own("logsumexp", name="jax.nn.logsumexp")(compiled(lambda x, axis: jax.nn.logsumexp(x, axis)))
entropy = own("entropy", name="jax.scipy.special.entr")(jax.jit(lambda p: jax.scipy.special.entr(p).sum(-1)))
kl_divergence = own("kl_divergence", name="jax.scipy.special.rel_entr")(
    jax.jit(lambda p, q: jax.scipy.special.rel_entr(p, q).sum(-1))
)
layer_norm = own("layer_norm", name="jax.nn.standardize")(
    jax.jit(lambda x, weight, bias, eps: jax.nn.standardize(x, epsilon=eps) * weight + bias)
)


@own("xavier_init", name="jax.nn.initializers.glorot_uniform")
def xavier_init(fan_in: int, fan_out: int, seed: int) -> Any:
    return jax.nn.initializers.glorot_uniform()(jax.random.key(seed), (fan_in, fan_out), "float32").T


@own("he_init", name="jax.nn.initializers.he_normal")
def he_init(fan_in: int, fan_out: int, seed: int) -> Any:
    return jax.nn.initializers.he_normal()(jax.random.key(seed), (fan_in, fan_out), "float32").T


def categorical(logits: Any, n: int, seed: int) -> Any:
    return jax.random.categorical(jax.random.key(seed), logits, shape=(n,))


sampler = own("sampler", name="jax.random.categorical")(jax.jit(categorical, static_argnums=1))
