"""Image encoders from timm, torchvision and the Hugging Face hub."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._util import limits
from .._util.fetching import timm_weights, within_reach
from ..errors import InputError, require, suggest
from . import hub
from .options import OF_LOADING, Options, check_taken, checked

IMAGENET: dict[str, Any] = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
USUAL_SIZE = 224
TIMM_SOURCES = ("hf-hub", "hf_hub", "local-dir")


class ImageEncoder(nn.Module):
    """A classifier without its last layer.

    Args:
        name: A timm model, such as `resnet18.a1_in1k` or `timm/resnet18.a1_in1k`, or `torchvision/resnet18`.
        size: The side of its input in pixels.
        pretrained: Whether to download its weights.
        timm_arguments: Changes to that timm model.
        architecture: A Hugging Face config, in which case `name` is only a name.
        network: That Hugging Face network with its weights. Without it they are fresh.
        projects: Whether CLIP's projection follows, into the space that it shares with texts.
        keeps_pooler: Whether a pooler that only averages and normalises stays, as BEiT's. Before format 5 it did not.
        torchvision_arguments: Changes to that torchvision model.
        may_round: Whether it has a `quick_form` while it is frozen. Before format 5 it did not.
    """

    def __init__(
        self,
        name: str,
        size: int = USUAL_SIZE,
        pretrained: bool = False,
        timm_arguments: dict[str, Any] | None = None,
        architecture: dict[str, Any] | None = None,
        network: nn.Module | None = None,
        projects: bool = False,
        keeps_pooler: bool = False,
        torchvision_arguments: Options | None = None,
        may_round: bool = True,
    ) -> None:
        super().__init__()
        limits.check("image_size", size, limits.IMAGE_SIZE)
        self.config: dict[str, Any] = {"name": name, "size": size, "may_round": may_round}
        library, _, model = name.replace(":", "/").rpartition("/")

        with hub.setting_up(f"{name} at {size} pixels"):
            if architecture:
                self.config |= {"architecture": hub.safe_architecture(architecture), "projects": projects}
                self.config["keeps_pooler"] = keeps_pooler
                network = network or hub.fresh_network(self.config["architecture"])
                self.network: nn.Module = _Transformer(network, projects, keeps_pooler)
                self.normalization = IMAGENET
            elif library == "torchvision":
                self.config["torchvision_arguments"] = arguments = checked(torchvision_arguments)
                self.network, self.normalization = _from_torchvision(model, pretrained, arguments)
            elif library in ("", "timm"):
                self.config["timm_arguments"] = timm_arguments
                self.network, self.normalization = _from_timm(model, size, pretrained, timm_arguments or {})
            else:
                raise InputError(f"an ImageEncoder is timm/NAME or torchvision/NAME; found {name!r}")

            with torch.no_grad():  # timm's num_features is not always the width that comes out
                self.out_features = self.eval()(torch.zeros(1, 3, size, size)).shape[1]

        self.train()

    @property
    def has_text_side(self) -> bool:
        """Whether it is the image side of a model such as SigLIP or CLIP."""
        return {"text_config", "vision_config"} <= self.config.get("architecture", {}).keys()

    def forward(self, x: Tensor | Sequence[Tensor]) -> Tensor:
        """For one image a row; or for any images, and each one's share in each row. A row without any gets zeros."""
        pixels, *shares = [x] if isinstance(x, Tensor) else x
        features = self.network(pixels).flatten(1).to(pixels.dtype)
        return shares[0].to(features.dtype) @ features if shares else features


def load_image_encoder(name: str, size: int | None, pretrained: bool, changes: Options | None = None) -> ImageEncoder:
    """By any name that `fit` takes, and by default at the size that the model's own config gives."""
    library, _, model = name.replace(":", "/").rpartition("/")
    changes = checked(changes)
    if "img_size" in changes:
        raise InputError("backbone_options cannot have img_size: give image_size, to which the images are resized too")

    with hub.setting_up(name):
        if name.partition(":")[0] in TIMM_SOURCES:
            encoder = _from_timm_source(name, size, pretrained, changes)
        elif library not in ("", "timm", "torchvision") or Path(name, "config.json").exists():
            return _from_hub(name, size, pretrained, changes)
        elif library == "torchvision":
            size = size or _torchvision_transforms(model).crop_size[0]
            encoder = ImageEncoder(name, size, pretrained, torchvision_arguments=changes)
        else:
            import timm

            defaults = timm.get_pretrained_cfg(model) if timm.is_model(model) else None
            encoder = ImageEncoder(
                name, size or (defaults.input_size[-1] if defaults else USUAL_SIZE), pretrained, changes
            )

    check_taken(encoder.network, changes)
    return encoder


class _Transformer(nn.Module):
    """Its pooled output, or else its first token."""

    def __init__(self, network: Any, projects: bool, keeps_pooler: bool) -> None:
        super().__init__()
        self.model = getattr(network, "vision_model", network)
        self.projection = getattr(network, "visual_projection", nn.Identity()) if projects else nn.Identity()
        if hasattr(self.model.config, "mask_ratio"):  # ViT-MAE would hide a random part of each image
            self.model.config.mask_ratio = 0.0

        pooler = getattr(self.model, "pooler", None) or nn.Identity()
        if any(weight.ndim > 1 or not keeps_pooler for weight in pooler.parameters()):
            self.model.pooler = None  # classifiers are published without a pooler's dense layer

        can_resize = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if can_resize else {}

    def forward(self, x: Tensor) -> Tensor:
        options: dict[str, Any] = dict(self.options)
        if hasattr(self.model.config, "mask_ratio"):  # and would shuffle the patches
            patches = (x.shape[-1] // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=x.device).expand(x.shape[0], -1)

        output = self.model(pixel_values=x, **options)
        pooled = output["pooler_output"] if "pooler_output" in output else output["last_hidden_state"][:, 0]
        return self.projection(pooled)


def _from_hub(name: str, size: int | None, pretrained: bool, changes: Options) -> ImageEncoder:
    architecture, network = hub.load_network(within_reach(name), pretrained, changes)
    own_size, normalization = _preparation_of(name, architecture)

    parts: dict[str, Any] = {"architecture": architecture, "network": network, "projects": True, "keeps_pooler": True}
    encoder = ImageEncoder(Path(name).name, size or own_size, **parts)
    encoder.normalization = normalization
    return encoder


def preparation_for(module: Any) -> tuple[int, dict[str, Any]]:
    """The size and the normalization for a module of the user's own: what timm or Hugging Face says, or ImageNet's."""
    if hub.is_from_transformers(module):
        return _preparation_of(module.name_or_path, module.config.to_dict())

    config = getattr(module, "pretrained_cfg", {})
    return config.get("input_size", [USUAL_SIZE])[-1], _normalization(config)


def _preparation_of(name: str, architecture: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The size and the normalization of a Hugging Face model's own image processor."""
    usual_size = architecture.get("vision_config", architecture).get("image_size") or USUAL_SIZE
    if not (name and any(hub.has_file(name, file) for file in ("preprocessor_config.json", "processor_config.json"))):
        return usual_size, IMAGENET

    processor = require("transformers", "text").AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    sizes = dict((processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size) or {})
    return min(filter(None, sizes.values()), default=usual_size), _normalization_by(processor)


def _normalization_by(processor: Any) -> dict[str, Any]:
    """From what it makes of plain colours, since each kind has switches of its own to scale and reorder them."""
    from PIL import Image  # which the core must not load

    colours = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double()
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2].reshape(3, -1)[:, :3]

    std = 1 / (white - black)
    found = {"mean": (-black * std).round(decimals=6).tolist(), "std": std.round(decimals=6).tolist()}
    return found | ({"bgr": True} if red[2] > black[2] else {})


def _from_timm_source(source: str, size: int | None, pretrained: bool, changes: Options) -> ImageEncoder:
    """It is saved under the name of its architecture, which needs neither the hub nor that folder."""
    import timm
    from huggingface_hub import hf_hub_download

    kind, _, index = source.partition(":")
    repository, _, revision = index.partition("@")
    file = Path(index, "config.json")
    if kind != "local-dir":
        file = Path(hf_hub_download(within_reach(repository), "config.json", revision=revision or None))

    config = json.loads(file.read_text("utf-8"))
    defaults = config.get("pretrained_cfg", config)
    size = size or defaults.get("input_size", [USUAL_SIZE])[-1]
    arguments = config.get("model_args", {}) | changes

    encoder = ImageEncoder(config["architecture"], size, timm_arguments=arguments)
    encoder.normalization = _normalization(defaults)
    if pretrained:
        sized = changes | _sized(config["architecture"], size)
        encoder.network.load_state_dict(timm.create_model(source, True, num_classes=0, **sized).state_dict())
    return encoder


def _from_timm(name: str, size: int, pretrained: bool, arguments: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}{suggest(name, timm.list_models())}")

    # Those about weights would open files or addresses.
    safe = {key: value for key, value in arguments.items() if not key.startswith(OF_LOADING)}
    safe["pretrained_cfg_overlay"] = timm_weights(name) if pretrained else None
    network = timm.create_model(name, pretrained=pretrained, **safe | {"num_classes": 0} | _sized(name, size))
    return network, _normalization(network.pretrained_cfg)


def _sized(name: str, size: int) -> dict[str, Any]:
    import timm

    defaults = timm.get_pretrained_cfg(name)
    return {"img_size": size} if defaults and defaults.fixed_input_size else {}


def _normalization(config: dict[str, Any]) -> dict[str, Any]:
    return {key: list(config.get(key, usual)) for key, usual in IMAGENET.items()}


def _torchvision_transforms(name: str) -> Any:
    from torchvision import models

    if name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier {name!r}{suggest(name, models.list_models(models))}")
    return models.get_model_weights(name).DEFAULT.transforms()


def _from_torchvision(name: str, pretrained: bool, arguments: Options) -> tuple[nn.Module, dict[str, Any]]:
    from torchvision import models

    transforms = _torchvision_transforms(name)
    network = models.get_model(name, weights="DEFAULT" if pretrained else None, **arguments)
    if hasattr(network, "aux_logits"):  # Inception and GoogLeNet: side outputs, and a rescaling tied to the weights
        network.aux_logits = False
        network.transform_input = True
        network.AuxLogits = network.aux1 = network.aux2 = None

    last = [path for path, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
    network.set_submodule(last, nn.Identity())
    return network, {"mean": list(transforms.mean), "std": list(transforms.std)}
