"""State dicts that load only under the labels that they were saved with."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from .._util.fixed import Fixed
from ..errors import InputError
from ..hierarchy import Hierarchy

LABEL_ORDER = "label_order"


class KnowsItsLabels(Fixed):
    hierarchy: Hierarchy

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        destination[prefix + LABEL_ORDER] = _digest(self.hierarchy)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state.pop(prefix + LABEL_ORDER, None)
        if saved is not None and not torch.equal(saved.cpu(), _digest(self.hierarchy)):
            raise InputError(
                "these weights are for other labels, or for the same labels in another order. Build the model on "
                f"the hierarchy that they were trained with, or if labels were only renamed, drop {LABEL_ORDER!r}"
            )
        super()._load_from_state_dict(state, prefix, *rest)


def _digest(hierarchy: Hierarchy) -> Tensor:
    names = "\0".join(hierarchy.names).encode(errors="surrogatepass")
    digest = hashlib.sha256(names + hierarchy.structure.parents.astype("<i4").tobytes()).digest()
    return torch.tensor(list(digest[:16]), dtype=torch.uint8)
