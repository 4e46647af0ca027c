"""Made-up rows for any model, which warm the server up and let a port of an export check itself."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ..hierarchy import Hierarchy
from ..hierarchy.label_text import example_paths

KINDS = {"text", "sequence", "number", "category", "image"}  # of the columns for which it makes up a fitting value
ODD_TEXT = "Crème brûlée: 3½ 綠茶!"


def made_up_rows(kinds: Mapping[str, str], hierarchy: Hierarchy) -> list[dict[str, Any]]:
    """Three, as the server takes them. The texts are labels' names, since a model is likely to know their words."""
    paths = example_paths(hierarchy)
    texts = [paths[0], paths[-1], ODD_TEXT]
    return [{name: _value(kind, row, text) for name, kind in kinds.items()} for row, text in enumerate(texts)]


def _value(kind: str, row: int, text: str) -> Any:
    if kind == "image":
        file = io.BytesIO()
        Image.fromarray(((row + 1) * np.arange(12 * 20 * 3) % 256).astype("u1").reshape(12, 20, 3)).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()

    return {"number": 1.5 * row**3, "sparse": {str(row + 1): 1.0}, "sequence": "GATTACAGC" * (row + 2)}.get(kind, text)
