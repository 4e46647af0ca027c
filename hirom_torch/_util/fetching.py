"""Fetching from the Hugging Face hub: the default encoders at fixed revisions, and no long wait for any model."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .progress import log

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_ENCODER = "timm/tf_efficientnetv2_s.in21k"
WEIGHTS = "model.safetensors"
ANSWER_SECONDS = 5


class Snapshot(NamedTuple):
    """A commit of a repository, and the bytes of each file that loading reads. A cut file shows by its size."""

    revision: str
    sizes: dict[str, int]


PINNED = {
    SENTENCE_ENCODER: Snapshot(
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        {
            WEIGHTS: 90_868_376,
            "1_Pooling/config.json": 190,
            "config.json": 612,
            "config_sentence_transformers.json": 116,
            "modules.json": 349,
            "sentence_bert_config.json": 53,
            "special_tokens_map.json": 112,
            "tokenizer.json": 466_247,
            "tokenizer_config.json": 350,
            "vocab.txt": 231_508,
        },
    ),
    IMAGE_ENCODER: Snapshot("91e43067637cfaf6f3d55d927a7d6a96a481ff8c", {WEIGHTS: 193_322_802}),
}


def fetched(name: str) -> str:
    """What to load for a model's name: a default encoder's folder, which is then whole, or else the name itself."""
    if name in PINNED and not Path(name).is_dir():
        return str(_whole_folder(name, PINNED[name]))
    return within_reach(name)


def within_reach(name: str) -> str:
    """The name, unless loading it would wait for a hub that does not answer."""
    from huggingface_hub import constants

    in_cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    if not (Path(name).is_dir() or in_cache.is_dir() or constants.HF_HUB_OFFLINE):
        _require_an_answer(name)
    return name


def timm_weights(model: str) -> dict[str, str]:
    """The `pretrained_cfg_overlay` by which timm finds a model's published weights."""
    import timm

    repository = getattr(timm.get_pretrained_cfg(model), "hf_hub_id", None)
    source = repository and fetched(repository)
    return {} if source == repository else {"file": str(Path(str(source), WEIGHTS))}


def _whole_folder(name: str, snapshot: Snapshot) -> Path:
    from huggingface_hub import errors, hf_hub_download

    download = partial(hf_hub_download, name, revision=snapshot.revision)

    def is_whole(file: str, **options: bool) -> bool:
        return Path(download(file, **options)).stat().st_size == snapshot.sizes[file]

    def is_cached(file: str) -> bool:
        try:
            return is_whole(file, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return False

    if lacking := [file for file in snapshot.sizes if not is_cached(file)]:
        _require_an_answer(name)
        megabytes = max(1, round(sum(snapshot.sizes[file] for file in lacking) / 1e6))
        log.info("Downloading %s (%d MB) from Hugging Face, once. None of your rows is sent.", name, megabytes)

    for file in lacking:
        if not (is_whole(file) or is_whole(file, force_download=True)):  # the client trusts what its cache holds
            raise InputError(f"cannot load the backbone {name}: the hub gave another {file} than the published one")
    return Path(download(WEIGHTS, local_files_only=True)).parent


def _require_an_answer(name: str) -> None:
    """The hub's own downloads would try again and again, for a quarter of an hour."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    address = hf_hub_url(name, "config.json")
    try:
        get_hf_file_metadata(address, timeout=ANSWER_SECONDS)
    except errors.HfHubHTTPError:
        pass  # it answered, and loading will say what is wrong
    except Exception as error:  # releases of the client differ in the HTTP library whose errors they raise
        is_offline = isinstance(error, errors.OfflineModeIsEnabled)
        reason = "HF_HUB_OFFLINE is set" if is_offline else "the hub does not answer"
        raise InputError(f"cannot load the backbone {name}: the cache lacks it, and {reason}") from None
