"""The samplers that transformers lacks, written from their formulas with lists and loops.

Each takes logits, with minus infinity for a dropped token, and returns the same.
"""

import math
import statistics

DROPPED = -math.inf


def softmax(logits):
    weights = [math.exp(each - max(logits)) for each in logits]
    return [each / sum(weights) for each in weights]


def dropping(logits, token_ids):
    return [DROPPED if token_id in token_ids else each for token_id, each in enumerate(logits)]


def by_falling_probability(logits):
    return sorted((i for i, each in enumerate(logits) if each > DROPPED), key=lambda i: -logits[i])


def top_a(logits, a):
    p = softmax(logits)
    return dropping(logits, {i for i, each in enumerate(p) if each < a * max(p) ** 2 and each < max(p)})


def tail_free(logits, z):
    order, p = by_falling_probability(logits), softmax(logits)
    curvature = [abs(p[a] - 2 * p[b] + p[c]) for a, b, c in zip(order, order[1:], order[2:], strict=False)]
    tail = {order[i] for i in range(1, len(order) - 1) if sum(curvature[:i]) / sum(curvature) > z}
    return dropping(logits, tail | {order[-1]})


def top_nsigma(logits, n):
    sigma = statistics.pstdev(each for each in logits if each > DROPPED)
    return dropping(logits, {i for i, each in enumerate(logits) if each < max(logits) - n * sigma})


def xtc(logits, threshold):
    p = softmax(logits)
    return dropping(logits, set([i for i in by_falling_probability(logits) if p[i] >= threshold][:-1]))


def dynatemp(logits, low, high, exponent):
    p = [each for each in softmax(logits) if each]
    entropy = -sum(each * math.log(each) for each in p)
    return [each / (low + (high - low) * (entropy / math.log(len(p))) ** exponent) for each in logits]


def smoothing(logits, f, c):
    top = max(logits)
    return [
        z if z == DROPPED else top - f * (3 - c) / 2 * (z - top) ** 2 + f * (c - 1) / 2 * (z - top) ** 3 for z in logits
    ]


def count_penalties(logits, output, presence, frequency):
    return [z - frequency * output.count(i) - presence * (i in output) for i, z in enumerate(logits)]


def dry(logits, history, breakers, multiplier, base, allowed):
    def longest_run(token_id):
        lengths = [0]
        for at in (at for at, each in enumerate(history) if each == token_id):
            lengths += [
                n for n in range(1, at + 1) if history[at - n : at] == history[-n:] and not breakers & set(history[-n:])
            ]
        return min(max(lengths), 50)

    runs = [0 if token_id in breakers else longest_run(token_id) for token_id in range(len(logits))]
    return [
        z - multiplier * base ** (m - allowed) if m >= max(allowed, 1) else z for z, m in zip(logits, runs, strict=True)
    ]


def skewed(logits, skew):
    """The probabilities."""
    p, total, result = softmax(logits), 0, [0.0] * len(logits)
    for i in by_falling_probability(logits):
        result[i] = (total + p[i]) ** math.exp(skew) - total ** math.exp(skew)
        total += p[i]
    return result


def mirostat(logits, mu):
    p = softmax(logits)
    return dropping(logits, {i for i, each in enumerate(p) if -math.log2(each) > mu and each < max(p)})
