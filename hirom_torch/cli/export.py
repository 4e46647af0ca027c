"""`hirom export`."""

from argparse import Namespace

from ..inference.exporting import export
from ..model import load


def run(options: Namespace) -> None:
    beside = export(load(options.model), options.out, options.miss_cost)
    print(f"Wrote {options.out}, with the label names in {beside}")
