"""A costly model's plain passes are shared between laws, which must hide no fault and blame no sound path."""

from collections import Counter

import numpy as np

import lmcheck
from lmcheck.models import remembered

TABLE = np.random.default_rng(0).standard_normal((50, 50))


class Bigram:
    vocab_size, max_length, costly = 50, 40, True

    def __init__(self):
        self.asked = Counter()

    def logits(self, ids):
        self.asked[tuple(ids)] += 1
        return TABLE[ids]

    def extend(self, state, ids):
        return TABLE[ids], None

    def batch_logits(self, ids, mask):
        return TABLE[ids]


def results(model, *laws):
    return lmcheck.check(lambda: model, "lm", laws=[f"lm/{law}" for law in laws]).results


def most_repeats(model):
    """Short ids are also used to learn about the model."""
    return max(count for ids, count in model.asked.items() if len(ids) > 3)


def test_each_plain_pass_runs_once():
    costly, cheap = Bigram(), Bigram()
    cheap.costly = False
    for model in (costly, cheap):
        assert {r.status for r in results(model, "causal", "prefix_consistent", "cache")} == {"passed"}
    assert most_repeats(costly) == 1 < most_repeats(cheap)


def test_the_law_of_repeating_calls_again():
    class Drifts(Bigram):
        def logits(self, ids):
            return super().logits(ids) * (1 + (self.asked[tuple(ids)] > 1 and len(ids) > 1))

    assert results(Drifts(), "repeatable")[0].status == "failed"


def test_a_cache_that_spoils_later_passes_is_found():
    class Leaks(Bigram):
        scale = 1

        def logits(self, ids):
            return self.scale * TABLE[ids]

        def extend(self, state, ids):
            self.scale = 2
            return TABLE[ids], None

    assert [r.status for r in results(Leaks(), "causal", "cache")] == ["passed", "failed"]


def test_a_model_that_changed_between_laws_is_not_blamed_for_its_padding():
    class Changes(Bigram):
        """Its first batch changes every path alike."""

        scale = 1

        def logits(self, ids):
            return self.scale * TABLE[ids]

        def batch_logits(self, ids, mask):
            self.scale = 2
            return self.scale * TABLE[ids]

    _, padding = results(Changes(), "prefix_consistent", "padding")
    assert "an earlier call" in padding.message


def test_a_model_may_reuse_its_output_buffer():
    class Reuses(Bigram):
        buffer = np.zeros((40, 50))

        def logits(self, ids):
            self.buffer[: len(ids)] = TABLE[ids]
            return self.buffer[: len(ids)]

    assert {r.status for r in results(Reuses(), "causal", "cache", "padding")} == {"passed"}


def test_the_pass_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setattr(remembered, "_MOST_BYTES", 2 * TABLE[:1].nbytes)
    kept, (a, b, c) = remembered.Remembered(), np.arange(3)[:, None]
    kept.add(a, TABLE[a])
    kept.add(b, TABLE[b])
    kept.get(a)
    kept.add(c, TABLE[c])
    kept.add(np.arange(3), TABLE[:3])
    assert [kept.get(ids) is not None for ids in (a, b, c, np.arange(3))] == [True, False, True, False]
