"""Features that are right alone must be right together. Each case is fitted once, and then meets every check."""

import itertools

import pytest

import hirom_torch as hr

from . import checks
from .cases import CASES, LEARNERS, Case, modes_of
from .user import User
from .world import World


@pytest.mark.parametrize("learner", LEARNERS)
def test_each_learner_meets_every_setting_of_every_two_modes(learner):
    cases = [case for case in CASES if case.learner == learner]
    for one, other in itertools.combinations(modes_of(learner), 2):
        assert len({(one in case, other in case) for case in cases}) == 4, (one, other)


def test_scorers_on_loaders_are_refused(tmp_path):
    user = User(World(Case("loaders", frozenset())), tmp_path)
    loader = user.labelled(user.world.draw(20), None)
    with pytest.raises(hr.InputError, match="scorers"):
        hr.fit(loader, val=loader, hierarchy=user.hierarchy, scorers=["forest"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hirom_torch.InputWarning")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_numbers_are_true(case, tmp_path, subtests):
    user = User(World(case), tmp_path)
    fitted = checks.Checks(user, user.fit())
    for name in checks.NAMES:
        with subtests.test(name):
            getattr(fitted, name)()
