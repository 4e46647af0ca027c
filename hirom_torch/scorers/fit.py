"""The automatic learner's fit.

A model has one encoder or none. Each candidate gets a trial, and must beat the cheaper ones on held-out rows.
"""

import copy
import importlib.util
from dataclasses import replace

import numpy as np
import torch

from .._util.fetching import SENTENCE_ENCODER
from .._util.progress import log
from ..backbones import TextEncoder
from ..backbones.quick import is_faster_in
from ..errors import InputError
from ..fitting.building import UncalibratedModel
from ..fitting.end_to_end import fine_tune
from ..inputs import BackboneChoice, CombinedPreprocessor
from ..inputs.combined import FittedParts
from ..inputs.fit_rows import TrainingRows
from ..inputs.text import transformer_for
from ..recipe import Run
from . import SCORERS
from .plan import ScorerPlan
from .shared_head.selecting import CHANCE_GAIN
from .trials import Trial, finished, first_trial, further_trial
from .update import update_scorers
from .warm_start import ScorerWarmStart

ITS_CHARACTERS = 600  # that the sentence encoder reads of a text
CHARACTERS_A_MINUTE = 1_500_000  # on two cores without its quick form,
CHARACTERS_A_TEXT = 12  # where a text's own first and last token count as so many
QUICK_SPEEDUP = 5
PAIRS_A_MINUTE = 20_000_000  # of a row and a label, in the regression on the encoder's features,
ROWS_OF_WEIGHTS = 1_000  # where a label's own weights count as so many rows

CLEAR_GAIN = 0.04  # of the loss, for which an encoder may make prediction far slower
STANDARD_ERRORS = 2.0
SOLVED_ACCURACY = 0.99
SOLVED_LOSS = 0.25  # a row, which also counts its labels after the first


def learn_scorers(
    rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts, run: Run, warm_start: ScorerWarmStart | None
) -> UncalibratedModel:
    if warm_start and plan.is_update:
        learned = update_scorers(rows, plan, fitted, warm_start)
    else:
        learned = fit_scorers(rows, plan, fitted, run)

    if any(SCORERS[name].keeps_rows for name in learned.model.settings["scorers"]):
        log.info("The model holds its training rows, to compare new ones with. Share it only as you would share those.")
    return learned


def fit_scorers(rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts, run: Run) -> UncalibratedModel:
    if fitted.encoder is not None and len(rows.train) and not plan.tries_tuning:
        hint = "To try fine-tuning it too, list fine_tuned in --model.scorers."
        log.info("The encoder is frozen, and its features are computed once. %s", hint)

    on_device = plan
    plan = plan.before_fork(run) if plan.tries_tuning else plan
    rows, first = first_trial(rows, plan, fitted)
    trials = [first]

    if plan.tries_encoder and (found := _sentence_encoder(first, rows, on_device)):
        fitted = found
        if any(SCORERS[name].reads_embedding for name in set(plan.recipe.scorers or SCORERS) - {"fine_tuned"}):
            trials.append(further_trial(first, rows, plan, fitted))
    if plan.tries_tuning and fitted.encoder is not None and first.folds:
        from ..training.running import DeviceMemoryError  # Lightning is slow to import

        try:
            trials.append(_fine_tuned(first, rows, on_device, fitted, run))
        except DeviceMemoryError as error:
            log.info("The fit goes on without fine_tuned: %s.", error)

    best = first
    for trial in trials[1:]:
        best = trial if _is_better(trial, best) else best
    if plan.tries_encoder and best is not first:
        plan = replace(plan, recipe=replace(plan.recipe, encoder=SENTENCE_ENCODER))
    elif plan.tries_encoder and trials[1:]:
        log.info("The encoder brings no clear gain, so the model goes without it.")

    learned = finished(best, rows, plan)
    accuracies = [trial.selection.accuracies for trial in (*trials, best) if trial.selection]
    learned.model.settings["scorer_accuracy"] = {name: own[name] for own in accuracies for name in own} or None
    return learned


def _sentence_encoder(on_ngrams: Trial, rows: TrainingRows, plan: ScorerPlan) -> FittedParts | None:
    """Where it is not tried, one line says why. Scorers that were named and cannot do without it always get it."""
    texts = on_ngrams.training.parts.split(rows.train.inputs).bags
    is_needed = bool(plan.recipe.scorers) and (plan.tries_tuning or on_ngrams.selection is None)
    if not is_needed and (reason := _why_not_to_try(on_ngrams, texts, plan)):
        log.info("No sentence encoder is tried, since %s. To add one: --model.encoder %s", reason, SENTENCE_ENCODER)
        return None

    try:
        choice = BackboneChoice(SENTENCE_ENCODER, plan.recipe, plan.device)
        tokens, encoder = transformer_for(texts, SENTENCE_ENCODER, choice)
    except InputError as error:
        if is_needed:
            raise
        log.info("No sentence encoder is tried: %s. --model.encoder takes another, a folder, or none.", error)
        return None

    log.info("Trying the sentence encoder %s. --model.encoder none turns this off.", SENTENCE_ENCODER)
    return FittedParts(CombinedPreprocessor(encoded=tokens), encoder)


def _why_not_to_try(on_ngrams: Trial, texts: np.ndarray, plan: ScorerPlan) -> str | None:
    selection = on_ngrams.selection
    if selection is None:
        return "no held-out rows could show its gain"
    if selection.accuracy >= SOLVED_ACCURACY and selection.losses.sum() < SOLVED_LOSS * selection.row_weights.sum():
        return "the n-grams leave nothing to gain"

    of_labels = [text for kind in plan.label_texts for own in kind for text in own]
    of_val = on_ngrams.folds[0].held.row_numbers if len(on_ngrams.folds[0].learn) == len(texts) else ()
    size = sum(min(len(text), ITS_CHARACTERS) + CHARACTERS_A_TEXT for text in (*texts, *of_labels))
    minutes = size * (1 + len(of_val) / len(texts)) / CHARACTERS_A_MINUTE
    if plan.device.type == "cpu" and minutes > 1:
        learning = len(plan.hierarchy) * (len(texts) + ROWS_OF_WEIGHTS) / PAIRS_A_MINUTE  # which is no quicker
        if minutes / QUICK_SPEEDUP + learning > 1 or not is_faster_in(torch.int8):
            return "a CPU would take over a minute for so much text and so many labels"
    if importlib.util.find_spec("sentence_transformers") is None:
        return 'that needs pip install ".[text]"'
    return None


def _fine_tuned(first: Trial, rows: TrainingRows, plan: ScorerPlan, frozen: FittedParts, run: Run) -> Trial:
    encoder = copy.deepcopy(frozen.encoder).requires_grad_(True)
    encoder = encoder.for_training() if isinstance(encoder, TextEncoder) else encoder

    # The network reads only what the encoder does. N-grams and tables stay with their own scorers.
    tokens = CombinedPreprocessor(encoded=frozen.parts.encoded)
    own_rows = rows if rows.val else rows.holding_out(first.folds[0].held.row_numbers)
    own_rows = own_rows.with_inputs(lambda inputs: tokens.split(inputs).embedding)

    head = fine_tune(own_rows, plan, FittedParts(tokens, encoder), run)
    return further_trial(first, rows, plan, FittedParts(tokens, encoder.eval()), head)


def _is_better(trial: Trial, earlier: Trial) -> bool:
    """On the held-out rows that both have. A model's first encoder must gain clearly, and a tuned one just gain."""
    if trial.selection is None or earlier.selection is None:
        return trial.selection is not None

    losses = trial.selection.losses
    weights = trial.selection.row_weights
    per_weight = (earlier.selection.losses / earlier.selection.row_weights.clamp(min=1e-12))[: len(losses)]
    gains = per_weight * weights - losses

    new_scorers = [SCORERS[name] for name in trial.selection.kept if SCORERS[name].reads_embedding]
    needed = CHANCE_GAIN * sum(len(scorer.priors) for scorer in new_scorers)
    if earlier.backbone.encoder is None:
        noise = STANDARD_ERRORS * float(gains.std(correction=0)) * len(gains) ** 0.5
        needed = max(needed, noise, CLEAR_GAIN * float(per_weight @ weights))
    return bool(new_scorers) and float(gains.sum()) > needed
