"""What a fit needs of a DataModule that is the user's own."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from ..errors import InputError


class Loaders(pl.LightningDataModule):
    def __init__(self, train: DataLoader, val: Any) -> None:
        super().__init__()
        if not isinstance(val, DataLoader):
            raise InputError("beside a DataLoader, give another as val=..., on whose rows the model is calibrated")
        self.loaders = train, val

    def train_dataloader(self) -> DataLoader:
        return self.loaders[0]

    def val_dataloader(self) -> DataLoader:
        return self.loaders[1]


class OwnData:
    """It calls `setup` only where something is missing without it, since a second call may split the rows anew."""

    def __init__(self, module: pl.LightningDataModule) -> None:
        self.module = module

    @property
    def hierarchy(self) -> Any:
        if getattr(self.module, "hierarchy", None) is None:
            self._set_up("fit")
        if (found := getattr(self.module, "hierarchy", None)) is None:
            raise InputError(
                "the labels are not known: give the DataModule an attribute hierarchy, or name a file with "
                "--hierarchy; hr.fit takes hierarchy=..."
            )
        return found

    def require(self, hook: str, purpose: str) -> None:
        if not is_overridden(hook, self.module):
            raise InputError(f"{type(self.module).__name__} needs a {hook} {purpose}")

    def batches(self, stage: str) -> Iterator[Any]:
        """Of all its loaders for `val`, `test` or `predict`, one after the other."""
        if stage != "val":
            self.require(f"{stage}_dataloader", f"to {stage}")
            self._set_up(stage)

        try:
            loaders = getattr(self.module, f"{stage}_dataloader")()
        except (AttributeError, TypeError):  # `setup` has not run yet, or only in the Trainer's own processes
            self._set_up("fit")
            loaders = getattr(self.module, f"{stage}_dataloader")()

        for loader in CombinedLoader(loaders).flattened:
            for batch in loader:
                yield self.module.on_after_batch_transfer(self.module.on_before_batch_transfer(batch, 0), 0)

    def _set_up(self, stage: str) -> None:
        self.module.prepare_data()
        self.module.setup(stage)
