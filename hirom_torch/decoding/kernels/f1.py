"""The set of best expected F1.

At size k, a label is worth E[on * 2 / (size of the truth + k)]. Both ways of computing this give a matrix
`joint` over (label, term), and a weight per term for each k: the worth is their product.
"""

import numpy as np

from ..._util.jit import inlined, kernel, vectorised
from ...hierarchy import Structure

STEP = 0.3
TIE = 1e-11


@kernel
def f1_rows(
    probs: np.ndarray, out: np.ndarray, unused: np.ndarray, graph: Structure, most: int, samples: int, seed: int
) -> None:
    is_conditioned = len(graph.conditioning_parent) > 0
    parent = graph.conditioning_parent if is_conditioned else graph.main_parent
    is_tree = is_conditioned or len(graph.extras) == 0  # further edges may only repeat what the paths imply

    rates, widths = _quadrature(probs.shape[1])
    table = np.empty((probs.shape[1] + 1, len(rates)))
    worth = np.empty(probs.shape[1])

    for row in range(len(probs)):
        q = probs[row]
        joint, terms, marginals = _on_tree(q, parent, rates, table) if is_tree else _on_dag(q, graph, samples, seed)
        mean_size = marginals.sum()
        order = _likeliest_first(marginals, graph)

        best = np.prod(1 - q[: graph.level_start[1]])
        best_worth = np.zeros(0)
        best_size = 0
        largest = min(most, len(order))

        # The first round tries the mean size, and its score lets the search from 1 pass over most sizes.
        floor = -1.0
        size = min(largest, int(mean_size) + 1)
        while 0 < size <= largest and (
            floor < 0 or 2 * mean_size / (mean_size + size) > best
        ):  # which bounds larger ones
            weights = 2 * widths * np.exp(-terms * size) if is_tree else 2 / (terms + size)
            found = _worth_of_candidates(joint, weights, marginals, order, size, graph, worth)
            chosen = np.partition(found, len(found) - size)[len(found) - size :]
            score = chosen.sum()

            if floor < 0:
                floor, size = max(0.0, score - 2 * TIE), 1
                continue
            if score > best + TIE:
                best, best_worth, best_size = score, found, size

            # No label gains worth with the size, so each further one adds at most the least of these.
            size += 1 + int(min(largest, max(0.0, max(best, floor) - score) / max(chosen[0], 1e-300)))

        # A child is never worth more than its parent, and a stable sort puts parents first among equals.
        out[row] = False
        for index in np.argsort(-best_worth, kind="mergesort")[:best_size]:
            out[row, order[index]] = True


@kernel
def _quadrature(labels: int) -> tuple[np.ndarray, np.ndarray]:
    """1 / x is the integral of exp(-rate x). These rates and widths get it to 12 digits, from 2 to twice the labels."""
    steps = np.arange(-3.6, np.log(32 * labels) + STEP, STEP)
    rates = np.exp(steps - np.exp(-steps)) / (2 * labels)
    return rates, STEP * rates * (1 + np.exp(-steps))


@kernel
def _likeliest_first(marginals: np.ndarray, graph: Structure) -> np.ndarray:
    """The labels that can be on. It caps each marginal at its parents', so that those come first."""
    for label in range(len(marginals)):
        for edge in range(graph.parent_start[label], graph.parent_start[label + 1]):
            marginals[label] = min(marginals[label], marginals[graph.parents[edge]])

    return np.argsort(-marginals, kind="mergesort")[: np.count_nonzero(marginals)]


@vectorised
def _worth_of_candidates(
    joint: np.ndarray,
    weights: np.ndarray,
    marginals: np.ndarray,
    order: np.ndarray,
    size: int,
    graph: Structure,
    worth: np.ndarray,
) -> np.ndarray:
    """Of the first labels in `order`, until none of the rest can be among the `size` best. `worth` is scratch space."""
    least = 2.0
    count = 0
    for label in order:
        if count >= size and 2 * marginals[label] / (1 + size) < least:
            break

        own = 0.0
        for term in range(len(weights)):
            own += joint[label, term] * weights[term]
        for edge in range(graph.parent_start[label], graph.parent_start[label + 1]):
            own = min(own, worth[graph.parents[edge]])

        worth[label] = own
        least = min(least, own) if count < size else least
        count += 1

    return worth[order[:count]]


@kernel
def _on_tree(
    q: np.ndarray, parent: np.ndarray, rates: np.ndarray, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """E[on * exp(-rate * size)] for each rate. Convolving sizes is multiplying these transforms."""
    count = len(q)
    decay = np.exp(-rates)
    table[:] = 1  # the last row is the root's, which parent -1 reaches
    for label in range(count - 1, -1, -1):
        own, above = table[label], table[parent[label]]
        chance = np.float64(q[label])
        for term in range(len(rates)):
            on = chance * decay[term] * own[term]
            either = on + (1 - chance)
            above[term] *= either
            own[term] = on / max(either, 1e-300)

    marginals = np.ones(count + 1)
    for label in range(count):
        marginals[label] = marginals[parent[label]] * q[label]
        own, above = table[label], table[parent[label]]
        for term in range(len(rates)):
            own[term] *= above[term]

    return table, rates, marginals[:count]


@kernel
def _on_dag(q: np.ndarray, graph: Structure, samples: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """P(on, size) for each size that occurs among top-down samples."""
    count, tops = len(q), graph.level_start[1]
    drawn, parents_on = np.empty(count, np.int32), np.zeros(count, np.int32)
    visit, term_of = np.full(count, -1, np.int32), np.full(count + 1, -1, np.int32)
    table, sizes, marginals = np.zeros((count, 16)), np.zeros(count + 1), np.zeros(count)
    terms = 0
    for sample in range(samples):
        size = head = 0
        for label in range(tops):
            drawn[size] = label
            size += _uniform(seed, sample, label) < q[label]
        while head < size:
            for edge in range(graph.child_start[drawn[head]], graph.child_start[drawn[head] + 1]):
                child = graph.children[edge]
                parents_on[child] = parents_on[child] + 1 if visit[child] == sample else 1
                visit[child] = sample
                needed = graph.parent_start[child + 1] - graph.parent_start[child]
                if parents_on[child] == needed and _uniform(seed, sample, child) < q[child]:
                    drawn[size] = child
                    size += 1
            head += 1
        if term_of[size] < 0:
            if terms == table.shape[1]:
                table = np.concatenate((table, np.zeros_like(table)), axis=1)
            term_of[size], sizes[terms] = terms, size
            terms += 1
        for index in range(size):
            table[drawn[index], term_of[size]] += 1 / samples
            marginals[drawn[index]] += 1 / samples
    return table, sizes[:terms], marginals


@inlined
def _uniform(seed: int, sample: int, label: int) -> float:
    """SplitMix64 of the three numbers, so that a row's draws do not depend on the rest of its batch."""
    counter = (np.uint64(seed) << np.uint64(44)) + (np.uint64(sample) << np.uint64(22)) + np.uint64(label)
    bits = (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits >> np.uint64(11)) * 2.0**-53
