"""`hirom download`."""

from argparse import Namespace
from pathlib import Path

from ..data import datasets


def run(options: Namespace) -> None:
    if options.name is None:
        print("\n".join(datasets.sources()))
        return
    dataset = datasets.download(options.name, Path(options.out) if options.out else None, options.mirror)
    for role, files in dataset._asdict().items():
        for file in files:
            print(f"{role}\t{file}")
