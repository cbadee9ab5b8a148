"""Right and wrong n-gram estimators, built on count tables, on scans of the corpus and on vectors."""

import math
from collections import Counter, defaultdict
from fractions import Fraction

import numpy as np

from zoo.registry import right, wrong

BOS, EOS = "<s>", "</s>"


def _events(corpus, order):
    """Every predicted token, with the order - 1 symbols before it."""
    padded = [(*[BOS] * (order - 1), *words, EOS) for words in corpus]
    return [(s[i - order + 1 : i], s[i]) for s in padded for i in range(order - 1, len(s))]


def _vocabulary(corpus):
    return sorted({word for words in corpus for word in words} | {EOS})


# Count tables: each context, of any length, maps to a Counter of its followers.


def _table(corpus, order):
    table = defaultdict(Counter)
    for context, word in _events(corpus, order):
        for start in range(order):
            table[context[start:]][word] += 1
    return dict(table)


def _continuation_table(corpus, order):
    table = defaultdict(Counter)
    for context, followers in _table(corpus, order).items():
        if len(context) == order - 1:
            table[context] = followers
        if context:
            table[context[1:]].update(followers.keys())
    return dict(table)


def _additive(table, alpha, size):
    def prob(word, context):
        seen = table.get(context, Counter())
        return (seen[word] + alpha) / (seen.total() + alpha * size)

    return prob


def _backoff(table, factor, shorten=lambda context: context[1:]):
    def prob(word, context):
        seen = table.get(context, Counter())
        if seen[word] or not context:
            return seen[word] / seen.total()
        return factor * prob(word, shorten(context))

    return prob


def _interpolated(table, mix):
    def prob(word, context):
        if context not in table:
            return prob(word, context[1:])
        seen = table[context]
        if not context:
            return seen[word] / seen.total()
        return mix(seen[word], seen.total(), len(seen), prob(word, context[1:]))

    return prob


def _witten_bell(table):
    return _interpolated(table, lambda count, total, types, lower: (count + types * lower) / (total + types))


def _discounted(table, d):
    return _interpolated(
        table, lambda count, total, types, lower: (max(count - d, 0) + d * types * lower) / total
    )


@right("ngram", smoothing="mle")
def table_mle(corpus, order):
    return _additive(_table(corpus, order), 0, 0)


@right("ngram", smoothing="laplace")
def table_laplace(corpus, order):
    return _additive(_table(corpus, order), 1, len(_vocabulary(corpus)))


@right("ngram", smoothing="lidstone", alpha=0.1, extra_symbols=["<s>", "<UNK>"])
def table_lidstone_with_extra_symbols(corpus, order):
    return _additive(_table(corpus, order), 0.1, len({*_vocabulary(corpus), BOS, "<UNK>"}))


@right("ngram", smoothing="stupid_backoff")
def table_stupid_backoff(corpus, order):
    return _backoff(_table(corpus, order), 0.4)


@right("ngram", smoothing="witten_bell")
def table_witten_bell(corpus, order):
    return _witten_bell(_table(corpus, order))


@right("ngram", smoothing="kneser_ney")
def table_kneser_ney(corpus, order):
    return _discounted(_continuation_table(corpus, order), 0.75)


@right("ngram")
def absolute_discounting(corpus, order):
    return _discounted(_table(corpus, order), 0.5)


# Scans: nothing is counted until it is asked for.


def _matching(events, suffix):
    return [(context, word) for context, word in events if context[len(context) - len(suffix) :] == suffix]


def _followers(events, suffix):
    return [word for _, word in _matching(events, suffix)]


@right("ngram", smoothing="mle")
def scanned_mle(corpus, order):
    events = _events(corpus, order)

    def prob(word, context):
        seen = _followers(events, context)
        return seen.count(word) / len(seen)

    return prob


@right("ngram", smoothing="stupid_backoff", factor=0.25)
def scanned_stupid_backoff_in_logs(corpus, order):
    events = _events(corpus, order)

    def prob(word, context):
        for skipped in range(order):
            seen = _followers(events, context[skipped:])
            if word in seen:
                return math.exp(skipped * math.log(0.25) + math.log(seen.count(word) / len(seen)))
        return 0.0

    return prob


@right("ngram", smoothing="kneser_ney", discount=0.5, min_order=2)
def scanned_kneser_ney_in_fractions(corpus, order):
    if order < 2:
        raise ValueError("continuation counts need an order of 2 or more")
    events, d = _events(corpus, order), Fraction(1, 2)

    def prob(word, context):
        p = None
        for start in reversed(range(order)):
            found = _matching(events, context[start:])
            if start:  # below the top order, each distinct preceding symbol counts once
                found = {(before[start - 1], after) for before, after in found}
            seen = [after for _, after in found]
            if p is None:
                p = Fraction(seen.count(word), len(seen))
            elif seen:
                p = (max(seen.count(word) - d, 0) + d * len(set(seen)) * p) / len(seen)
        return float(p)

    return prob


# Vectors: the whole distribution at once, from one row of counts for each length of suffix.


def _vectorised(corpus, order, distribution):
    index = {word: i for i, word in enumerate(_vocabulary(corpus))}
    grams = np.array([[index.get(s, -1) for s in (*u, w)] for u, w in _events(corpus, order)])

    def prob(word, context):
        agree = grams[:, :-1] == [-1 if s == BOS else index.get(s, -2) for s in context]
        rows = [grams[agree[:, start:].all(-1), -1] for start in reversed(range(order))]
        return distribution([np.bincount(row, minlength=len(index)) for row in rows])[index[word]]

    return prob


@right("ngram", smoothing="laplace")
def vector_laplace(corpus, order):
    return _vectorised(corpus, order, lambda counts: (counts[-1] + 1) / (counts[-1] + 1).sum())


@right("ngram", smoothing="lidstone", alpha=2.5)
def vector_lidstone(corpus, order):
    return _vectorised(corpus, order, lambda counts: (counts[-1] + 2.5) / (counts[-1] + 2.5).sum())


@right("ngram", smoothing="witten_bell")
def vector_witten_bell(corpus, order):
    def distribution(counts):
        p = counts[0] / counts[0].sum()
        for row in filter(np.any, counts[1:]):
            trust = row.sum() / (row.sum() + np.count_nonzero(row))
            p = trust * row / row.sum() + (1 - trust) * p
        return p

    return _vectorised(corpus, order, distribution)


@right("ngram")
def mean_of_the_seen_orders_in_float32(corpus, order):
    def distribution(counts):
        return np.mean([row / row.sum() for row in counts if row.any()], axis=0).astype(np.float32)

    return _vectorised(corpus, order, distribution)


@wrong("ngram", "formula", smoothing="kneser_ney")
def raw_counts_at_the_middle_orders(corpus, order):
    # Still sums to 1, and is right up to order 2.
    return _discounted(_table(corpus, order) | {(): _continuation_table(corpus, order)[()]}, 0.75)


@wrong("ngram", "off by one", smoothing="laplace")
def end_symbol_not_in_the_vocabulary_size(corpus, order):
    return _additive(_table(corpus, order), 1, max(len(_vocabulary(corpus)) - 1, 1))


@wrong("ngram", "option", smoothing="lidstone", alpha=0.5, extra_symbols=["<UNK>"])
def extra_symbol_not_counted(corpus, order):
    return _additive(_table(corpus, order), 0.5, len(_vocabulary(corpus)))


@wrong("ngram", "axis", smoothing="stupid_backoff")
def backs_off_from_the_wrong_end(corpus, order):
    return _backoff(_table(corpus, order), 0.4, shorten=lambda context: context[:-1])


@wrong("ngram", "mask", smoothing="witten_bell")
def empty_strings_skipped(corpus, order):
    return _witten_bell(_table([words for words in corpus if words] or corpus, order))


@wrong("ngram", "size", smoothing="mle")
def counts_saturate_at_255(corpus, order):
    table = {
        u: Counter({w: min(n, 255) for w, n in seen.items()}) for u, seen in _table(corpus, order).items()
    }
    return _additive(table, 0, 0)


@wrong("ngram", "half precision", smoothing="kneser_ney")
def probabilities_stored_in_float16(corpus, order):
    prob = table_kneser_ney(corpus, order)
    return lambda word, context: float(np.float16(prob(word, context)))


@wrong("ngram", "infinity")
def unseen_context_is_zero_over_zero(corpus, order):
    @np.errstate(invalid="ignore")
    def distribution(counts):
        return np.mean([row / row.sum() for row in counts], axis=0)

    return _vectorised(corpus, order, distribution)


@wrong("ngram", "state")
def asking_adds_a_follower(corpus, order):
    # Reading a defaultdict inserts the key, and the number of keys is the interpolation weight.
    table, size = _table(corpus, order), len(_vocabulary(corpus))
    followers = {context: defaultdict(int, seen) for context, seen in table.items()}

    def prob(word, context):
        if context not in followers:
            return 1 / size
        seen = followers[context]
        return (seen[word] + len(seen) / size) / (sum(seen.values()) + len(seen))

    return prob
