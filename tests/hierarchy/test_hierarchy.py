import copy
import pickle

import networkx as nx
import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch._util import limits

from .. import oracles


def test_worked_example():
    h = hr.Hierarchy.from_edges(oracles.PETS)
    assert h.names == ("animal", "pet", "bird", "dog", "beagle")
    assert h.costs.tolist() == [0.5, 0.5, 0.25, 0.75, 0.75] and h.costs.dtype == torch.float64
    assert set(h.edges) == set(oracles.PETS) and not h.is_tree and h.depth == 3
    assert h.ancestors("beagle") == ["animal", "pet", "dog"] and h.children("animal") == ["bird", "dog"]
    assert h.names_of(h.encode([["dog"], []]), most_specific=True) == [["dog"], []]
    assert h.subset(["dog"]).names == ("animal", "pet", "dog")
    assert h.subset(["dog"]).costs.tolist() == [0.5, 0.5, 1.0]


@pytest.mark.parametrize("dag", [False, True])
def test_costs_and_ancestors_match_networkx(dag):
    for _, h in oracles.cases(40, dag, most=25):
        np.testing.assert_allclose(h.costs, oracles.costs(h))
        graph = oracles.graph(h)
        for i, row in enumerate(h.encode([[name] for name in h.names])):
            assert set(row.nonzero()[:, 0].tolist()) == nx.ancestors(graph, i) | {i}
        assert hr.Hierarchy.from_networkx(h.to_networkx()) == h == hr.Hierarchy(**h.to_dict())


def test_a_sole_top_called_root_is_implicit():
    assert hr.Hierarchy.from_edges([("ROOT", "a"), ("a", "b")]).names == ("a", "b")
    assert hr.Hierarchy.from_edges([("root", "a"), ("stem", "b")]).names == ("root", "stem", "a", "b")
    h = hr.Hierarchy.from_paths(["Root > a > b"])
    assert h.names == ("a", "a > b") and h.index("Root > a > b") == 1


def test_labels_are_found_as_people_write_them():
    h = hr.Hierarchy.from_paths(["Home > Knives", "Sport > Knives", "Home > Pans", "01", "1"])
    assert h.index("home>KNIVES ") == h.names.index("Home > Knives")
    assert h.index("Pans") == h.names.index("Home > Pans") and h.index("01") != h.index(1)
    with pytest.raises(hr.InputError, match="could be 'Home > Knives', 'Sport > Knives'"):
        h.index("Knives")
    assert "Sport > Pans" not in h
    pets = hr.Hierarchy.from_edges(oracles.PETS, titles={"dog": "Canis"}, aliases={"K9": "dog"})
    assert {pets.index(text) for text in ["dog", "canis", "K9", "pet > dog"]} == {3}
    assert "bird > dog" not in pets


def test_mistakes_are_named():
    with pytest.raises(hr.InputError, match="cycle: b -> c -> d -> b"):
        hr.Hierarchy.from_edges([("a", "b"), ("b", "c"), ("c", "d"), ("d", "b"), ("d", "e")])
    with pytest.raises(hr.InputError, match="cycle: a -> a"):
        hr.Hierarchy.from_edges([("a", "a")])
    with pytest.raises(hr.InputError, match="row 1.*'dgo'.*nearest is 'dog'"):
        hr.Hierarchy.from_edges(oracles.PETS).encode([[], ["dgo"]])
    with pytest.raises(hr.InputError, match="no labels"):
        hr.Hierarchy.from_edges([])
    with pytest.raises(hr.InputError, match="directed"):
        hr.Hierarchy.from_networkx(nx.path_graph(3))


@pytest.mark.parametrize("limit", ["LABELS", "DEPTH", "ANCESTOR_PAIRS"])
def test_limits(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(hr.InputError, match="above the limit"):
        hr.Hierarchy.from_edges(oracles.PETS)


def test_it_cannot_be_changed_and_can_be_copied():
    h = hr.Hierarchy.from_edges(oracles.PETS)
    h.costs.zero_()
    h.index("dog")
    assert h.costs.sum() > 0
    assert pickle.loads(pickle.dumps(h)) == h == copy.deepcopy(h)
