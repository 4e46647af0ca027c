"""peft's LoRA layers, also for a network that reads a layer's `weight` in place of calling it, as Swin V2 does."""

from typing import Any

from peft.tuners import lora
from torch import Tensor


class _ShowsChange:
    @property
    def weight(self: Any) -> Tensor:
        unchanged = self.get_base_layer().weight
        return unchanged if self.merged else unchanged + self.get_delta_weight(self.active_adapters[0])


class Linear(_ShowsChange, lora.Linear):
    pass


class Conv2d(_ShowsChange, lora.Conv2d):
    pass


IN_PLACE_OF = {lora.Linear: Linear, lora.Conv2d: Conv2d}
