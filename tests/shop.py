"""Generated product titles, of which about three in four can be told from their words."""

import numpy as np
import pandas as pd

import hirom_torch as hr

from .samples import made_up_words

LEAVES = [f"{top}{top} > {top}{leaf}" for top in range(4) for leaf in range(5)]
VOCABULARY = np.array(made_up_words(np.random.default_rng(99), 500))
OWN_WORDS = VOCABULARY[:100].reshape(len(LEAVES), -1)


def offers(rows, seed, leaves=20, noise=0.25):
    rng = np.random.default_rng(seed)
    true = rng.choice(leaves, rows)
    shown = np.where(rng.random(rows) < 1 - noise, true, rng.choice(leaves, rows))

    words = [[*rng.choice(OWN_WORDS[leaf], 2, replace=False), *rng.choice(VOCABULARY[100:], 6)] for leaf in shown]
    return pd.DataFrame({"text": [" ".join(rng.permutation(own)) for own in words], "labels": np.array(LEAVES)[true]})


def edited(rows, seed):
    """With one word changed in each text."""
    rng = np.random.default_rng(seed)
    return rows.assign(text=[f"{text.rpartition(' ')[0]} {rng.choice(VOCABULARY[100:])}" for text in rows["text"]])


def first_is_right(model, rows):
    return hr.evaluate(model, hr.make_rows(rows))["precision_at_1"]


def closing_score(model):
    return model.settings["validation"]["precision_at_1"]
