"""A fit on another classifier's scores, which only calibrates them."""

from ..data.label_costs import read_label_costs
from ..data.provenance import Provenance
from ..errors import InputError, some
from ..given_scores import from_scores
from ..inputs.training_rows import TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import Recipe
from .calibration import calibrate_from, check_default_miss_cost, record_scores
from .new_model import take_settings


def fit_on_given_scores(rows: TrainingRows, recipe: Recipe) -> HierarchicalClassifier:
    check_default_miss_cost(recipe.miss_cost, rows.hierarchy)
    learning = [name for name in ("backbone", "encoder", "scorers", "head") if getattr(recipe, name)]
    if options := learning + recipe.network_options():
        raise InputError(f"another classifier's scores are only calibrated, so they take no {some(options)}")

    schema = rows.train.schema
    model = from_scores(rows.hierarchy, list(schema.columns), schema.options.score_kind, exclusive=recipe.exclusive)
    model.schema = schema
    model.provenance = Provenance(rows.seed, salt=rows.salt)
    take_settings(model, recipe, read_label_costs(recipe.label_costs, rows.hierarchy), rows.seed)

    if len(rows.train):
        record_scores(model, rows.target, recipe, calibrate_from(model, rows.val or rows.train, recipe.calibrate))
    return model
