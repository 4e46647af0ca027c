"""`hirom serve`."""

from argparse import Namespace

from ..serving import serve
from .shared import open_model


def run(options: Namespace) -> None:
    serve(open_model(options.model, options.backbone, options.device), options.host, options.port, options.max_bytes)
