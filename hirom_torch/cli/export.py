"""`hirom export`."""

from argparse import Namespace

from ..inference.exporting import export
from .shared import open_model


def run(options: Namespace) -> None:
    beside = export(open_model(options.model, options.backbone), options.out, options.miss_cost)
    print(f"Wrote {options.out}, with the label names and examples in {beside}")
