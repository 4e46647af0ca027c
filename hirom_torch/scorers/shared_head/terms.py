"""What the shared head sees of a node. Nothing in it names the node, so the head also serves labels without rows.

Tensors serve training, export and GPUs. A kernel does the same on a CPU a row at a time, within the processor's cache.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.jit import in_threads, inlined, vectorised
from ..nodes import SATURATION, Nodes, Scores, saturated

OF_EACH_SCORE = ("own", "saturated", "behind_best", "behind_siblings", "parent", "ancestors")
OF_THE_NODE = ("rows", "parent_rows", "has_rows", "constant", "is_stop", "siblings", "depth")
ANCESTORS = 4  # the nearest, whose mean is taken
CELLS_PER_THREAD = 4_000


def term_count(sources: int) -> int:
    return len(OF_EACH_SCORE) * sources + len(OF_THE_NODE)


def source_of_terms(sources: int) -> Tensor:
    """-1 for the terms of the node."""
    return F.pad(torch.arange(sources).repeat(len(OF_EACH_SCORE)), (0, len(OF_THE_NODE)), value=-1)


def term_place(name: str, sources: int) -> int:
    """Of a term of the node, or of the first source's term."""
    if name in OF_EACH_SCORE:
        return OF_EACH_SCORE.index(name) * sources
    return len(OF_EACH_SCORE) * sources + OF_THE_NODE.index(name)


def node_traits(nodes: Nodes) -> Tensor:
    """The terms that never change, and last one over the number of ancestors that count."""
    is_stop = torch.arange(len(nodes) + 1) >= len(nodes.hierarchy)
    siblings = torch.bincount(nodes.parent)[nodes.parent]
    depths = nodes.hierarchy.depths[nodes.label] + is_stop

    traits = [torch.ones(len(depths)), is_stop, siblings.log() / 4, depths.log() / 2]
    return torch.stack([*traits, 1 / (depths - 1).clamp(1, ANCESTORS)])


def terms_of(scores: Scores, nodes: Nodes, traits: Tensor) -> Tensor:
    """Of shape (rows, terms, places). A score of 0 says nothing, and a node that is not listed has only those."""
    values = scores.values.float()
    if scores.is_listed is not None:
        values = values * scores.is_listed[:, None]

    own = values[:, :-1]
    rows = values[:, -1:]
    above = nodes.parent[:-1] if scores.above is None else scores.above[:, None]
    own_traits = scores.at_nodes(traits).float().expand(own.shape[0], -1, -1)

    best = (own * scores.at_nodes(nodes.is_ending)[:, None]).amax(-1, keepdim=True)
    best_child = F.pad(torch.zeros_like(own), (0, 1)).scatter_reduce(-1, above.expand_as(own), own, "amax")

    flattened = saturated(own)
    parent = _of_parent(flattened, above)
    ancestors = parent
    for _ in range(min(ANCESTORS, nodes.hierarchy.depth) - 1):
        ancestors = parent + _of_parent(ancestors, above)

    of_scores = [own, flattened, own - best, own - _at(best_child, above), parent, ancestors * own_traits[:, -1:]]
    of_node = [rows, _of_parent(rows, above), (rows > 0).float(), own_traits[:, :-1]]
    return torch.cat(of_scores + of_node, dim=1)


def _of_parent(values: Tensor, above: Tensor) -> Tensor:
    return _at(F.pad(values, (0, 1)), above)


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(-1, places.expand(values.shape[0], values.shape[1], -1))


def compiled_outputs(scores: Scores, nodes: Nodes, traits: Tensor, weights: Tensor, output_weight: Tensor) -> Tensor:
    """Of shape (rows, members, places). `weights` has those of the hidden units, the members and inner labels."""
    values = scores.values if scores.is_listed is None else scores.values * scores.is_listed[:, None]
    above = nodes.parent[None, :-1] if scores.above is None else scores.above
    tensors = (values.float(), above, scores.at_nodes(traits).float(), scores.at_nodes(nodes.is_ending))
    by_row = [tensor.contiguous().numpy() for tensor in tensors]

    rows, _, places = values.shape
    out = np.empty((rows, len(output_weight), places), np.float32)
    shared = (min(ANCESTORS, nodes.hierarchy.depth), weights.numpy(), output_weight.detach().float().numpy())

    def work(part: slice) -> None:
        _outputs(*(array[part] if len(array) > 1 else array for array in by_row), *shared, out[part])

    in_threads(work, rows, min(torch.get_num_threads(), rows * places // CELLS_PER_THREAD))
    return torch.from_numpy(out)


@vectorised
def _outputs(
    values: np.ndarray,
    above: np.ndarray,
    traits: np.ndarray,
    is_ending: np.ndarray,
    levels: int,
    weights: np.ndarray,
    output_weight: np.ndarray,
    out: np.ndarray,
) -> None:
    """`above`, `traits` and `is_ending` may have one row for all."""
    members, units = output_weight.shape
    places = values.shape[2]
    terms = np.empty((weights.shape[1], places), np.float32)
    sums = np.empty(places, np.float32)

    for row in range(len(out)):
        layout = min(row, len(above) - 1)
        _fill_terms(values[row], above[layout], traits[layout], is_ending[layout], levels, terms)

        for member in range(members):
            logits = out[row, member]
            _weigh(weights[members * units + member], terms, logits)
            for unit in range(units):
                _weigh(weights[member * units + unit], terms, sums)
                for place in range(places):
                    logits[place] += output_weight[member, unit] * max(sums[place], np.float32(0))

        _weigh(weights[-1], terms, sums)
        for place in range(places):
            if not is_ending[layout, place]:
                out[row, :, place] = sums[place]


@inlined
def _weigh(weights: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """There are always 6 terms for each score and 7 of the node, so all but one go three at a time."""
    for place in range(len(out)):
        out[place] = weights[0] * terms[0, place]

    for term in range(1, len(weights), 3):
        first, second, third = terms[term], terms[term + 1], terms[term + 2]
        a, b, c = weights[term], weights[term + 1], weights[term + 2]
        for place in range(len(out)):
            out[place] += a * first[place] + b * second[place] + c * third[place]


@vectorised
def _fill_terms(
    values: np.ndarray, above: np.ndarray, traits: np.ndarray, is_ending: np.ndarray, levels: int, terms: np.ndarray
) -> None:
    sources = len(values) - 1
    places = values.shape[1]
    best_child = np.empty(places + 1, np.float32)
    flattened = np.zeros(places + 1, np.float32)  # the last place is the root's

    for source in range(sources):
        own = values[source]
        best = np.float32(own[0] * is_ending[0])
        best_child[:] = 0
        for place in range(places):
            best = max(best, np.float32(own[place] * is_ending[place]))
            best_child[above[place]] = max(best_child[above[place]], own[place])
            flattened[place] = np.log(np.float32(SATURATION * own[place] + 1)) if own[place] > 0 else 0

        for place in range(places):
            ancestor = above[place]
            ancestors = flattened[ancestor]
            for _ in range(levels - 1):
                ancestor = above[ancestor] if ancestor < places else ancestor
                ancestors += flattened[ancestor]

            terms[source, place] = own[place]
            terms[sources + source, place] = flattened[place]
            terms[2 * sources + source, place] = own[place] - best
            terms[3 * sources + source, place] = own[place] - best_child[above[place]]
            terms[4 * sources + source, place] = flattened[above[place]]
            terms[5 * sources + source, place] = ancestors * traits[-1, place]

    of_node = terms[6 * sources :]
    for place in range(places):
        of_node[0, place] = values[-1, place]
        of_node[1, place] = values[-1, above[place]] if above[place] < places else 0
        of_node[2, place] = values[-1, place] > 0
        for trait in range(len(traits) - 1):
            of_node[3 + trait, place] = traits[trait, place]
