"""A freshly initialised torch decoder, and ports of it that hold its weights in other forms, or misuse them."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS = 40, 16, 2


class Original(nn.Module):
    """Its gains are 1, its biases are 0, and so is the projection after its attention."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.first, self.second, self.last = (nn.LayerNorm(WIDTH) for _ in range(3))
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight, self.dropout = self.table.weight, nn.Dropout(0.1)
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.named_parameters():
            if name.endswith("bias") or name == "out.weight":
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=0.02, generator=generator)
        self.convert()

    def convert(self):
        """What a port does to the original's weights."""

    def forward(self, ids):
        x = self.dropout(self.table(ids))
        x = x + self.project(self.attend(*self.qkv(self.first(x))))
        return self.head(self.last(x + self.mlp(x)))

    def qkv(self, x):
        return self.q(x), self.k(x), self.v(x)

    def attend(self, *qkv, scale=None):
        heads = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in qkv)
        return (
            functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
            .transpose(1, 2)
            .flatten(2)
        )

    def project(self, x):
        return self.out(x)

    def mlp(self, x):
        return self.down(self.activate(self.up(self.second(x))))

    def activate(self, x):
        return functional.silu(x)


class Renamed(nn.Module):
    """Holds a model under other names, in the same order."""

    def __init__(self, model):
        super().__init__()
        self.body = model

    def forward(self, ids):
        return self.body(ids)


class Wrapper:
    vocab_size = VOCABULARY

    def __init__(self, model):
        self.network = model.eval()

    def logits(self, ids):
        with torch.inference_mode():
            return self.network(torch.tensor(ids)[None])[0].numpy()


class _OffsetNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return functional.layer_norm(x, (WIDTH,), 1 + self.weight, self.bias)


class OffsetGains(Original):
    def convert(self):
        self.first, self.second, self.last = (_OffsetNorm() for _ in range(3))


class Reordered(Original):
    def convert(self):
        norms = {name: self._modules[name] for name in ("last", "first", "second")}
        rest = {name: module for name, module in self._modules.items() if name not in norms}
        self._modules = {"table": self.table} | norms | rest


class TransposedZeros(Original):
    def project(self, x):
        return x @ self.out.weight + self.out.bias


class PermutedUnits(Original):
    def convert(self):
        self.up.weight.data, self.down.weight.data = self.up.weight.flip(0), self.down.weight.flip(1)


class Fused(Original):
    def convert(self):
        self.fused = nn.Linear(WIDTH, 3 * WIDTH)
        self.fused.weight.data = torch.cat([self.q.weight, self.k.weight, self.v.weight])
        nn.init.zeros_(self.fused.bias)
        del self.q, self.k, self.v

    def qkv(self, x):
        return self.fused(x).chunk(3, -1)


class Cached(Original):
    def convert(self):
        parts = self.q, self.k, self.v
        self.fused = [
            torch.cat([getattr(part, name).detach() for part in parts]) for name in ("weight", "bias")
        ]

    def qkv(self, x):
        return functional.linear(x, *self.fused).chunk(3, -1)


class CachedAtFirstCall(Original):
    gain = None

    def mlp(self, x):
        if self.gain is None:
            self.gain = self.second.weight.detach().clone()
        return self.down(
            self.activate(self.up(functional.layer_norm(x, (WIDTH,), self.gain, self.second.bias)))
        )


class Folded(Original):
    def convert(self):
        self.register_buffer("matrix", (self.up.weight * self.second.weight).detach())
        self.register_buffer("shift", self.up(self.second.bias).detach())

    def mlp(self, x):
        inner = functional.linear(functional.layer_norm(x, (WIDTH,)), self.matrix, self.shift)
        return self.down(self.activate(inner))


class ScaledQueries(Original):
    def convert(self):
        self.q.weight.data *= (WIDTH // HEADS) ** -0.5

    def attend(self, *qkv):
        return super().attend(*qkv, scale=1.0)


class Untied(Original):
    def convert(self):
        self.head.weight = nn.Parameter(self.table.weight.detach().clone())


class HeadAsAView(Original):
    def convert(self):
        del self.head
        transposed = self.table.weight.detach().T
        self.head = lambda x: x @ transposed


class _Adapted(nn.Linear):
    """A linear layer with a fresh LoRA, which is skipped once it has been merged."""

    def __init__(self, base, merged):
        super().__init__(WIDTH, WIDTH)
        self.weight, self.bias, self.merged = base.weight, base.bias, merged
        self.lora_a = nn.Parameter(torch.linspace(-1, 1, 2 * WIDTH).view(WIDTH, 2))
        self.lora_b = nn.Parameter(torch.zeros(2, WIDTH))

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.lora_a @ self.lora_b)


def with_lora(merged):
    model = Original()
    model.v = _Adapted(model.v, merged)
    return model


class Checkpointed(Original):
    def mlp(self, x):
        return checkpoint(super().mlp, x, use_reentrant=True)


class PadDoesNotLearn(Original):
    def convert(self):
        self.table.padding_idx = 3


RIGHT = [
    OffsetGains,
    Reordered,
    TransposedZeros,
    PermutedUnits,
    Fused,
    Cached,
    CachedAtFirstCall,
    Folded,
    ScaledQueries,
    Untied,
    HeadAsAView,
    Checkpointed,
    PadDoesNotLearn,
]


class IgnoresAGain(Original):
    def mlp(self, x):
        return self.down(self.activate(self.up(functional.layer_norm(x, (WIDTH,), None, self.second.bias))))


class OneNormTwice(Original):
    def mlp(self, x):
        return self.down(self.activate(self.up(self.first(x))))


class BiasTwice(Original):
    def mlp(self, x):
        return super().mlp(x) + self.down.bias


class BiasBeforeGain(Original):
    def mlp(self, x):
        normed = (functional.layer_norm(x, (WIDTH,)) + self.second.bias) * self.second.weight
        return self.down(self.activate(self.up(normed)))


class UnscaledAttention(Original):
    def attend(self, *qkv):
        return super().attend(*qkv, scale=1.0)


class NoAttention(Original):
    def forward(self, ids):
        x = self.table(ids)
        return self.head(self.last(x + self.mlp(x)))


class FusedAndIgnoresAGain(Fused, IgnoresAGain):
    pass


class ReorderedAndUnscaled(Reordered, UnscaledAttention):
    pass


HIDDEN = [
    IgnoresAGain,
    OneNormTwice,
    BiasTwice,
    BiasBeforeGain,
    UnscaledAttention,
    NoAttention,
    FusedAndIgnoresAGain,
    ReorderedAndUnscaled,
]


def with_slope(x, factor):
    return x.detach() + factor * (x - x.detach())


class SlightlySteep(Original):
    def activate(self, x):
        return with_slope(functional.silu(x), 1.002)


class DetachedKeys(Original):
    def attend(self, q, k, v):
        return super().attend(q, k.detach(), v)


class OnlyTheFirstRowLearns(Original):
    def project(self, x):
        return self.out(torch.cat([x[:1], x[1:].detach()]))


class DetachedBias(Original):
    def project(self, x):
        return functional.linear(x, self.out.weight, self.out.bias.detach())


WRONG_BACKWARD = [SlightlySteep, DetachedKeys, OnlyTheFirstRowLearns, DetachedBias]
