"""A model and its default decoder as one graph, for runtimes that do not have this package."""

import base64
import copy
import json
import logging
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from .._util.files import PathLike, replacing
from ..backbones import ImageEncoder, TextEncoder, is_from_transformers
from ..backbones.hub import with_lora_merged
from ..costs import PerLabel
from ..decoding.threshold import RULES_ON_GRAPH, GraphDecoder, can_decode_on_graph
from ..errors import InputError, require
from ..hierarchy.passes import graph_of
from ..inputs import Preprocessor, TokenPreprocessor
from ..inputs.base import Example
from ..model import HierarchicalClassifier
from .examples import KINDS, made_up_rows

ONNX_BYTES = 2_000_000_000
ONNX_OPSET = 20
OUTPUTS = ["probs", "marginals", "labels"]
SHOWN_MARGINALS = 5  # of each example


class _Graph(nn.Module):
    """With `keys`, the backbone takes a dictionary."""

    def __init__(self, model: HierarchicalClassifier, miss_cost: float | Tensor, keys: list[str] | None) -> None:
        super().__init__()
        self.model = copy.deepcopy(with_lora_merged(model))
        for part in self.model.modules():
            if isinstance(part, TextEncoder | ImageEncoder):
                part.config["may_round"] = False  # so the examples have the graph's own answers
        self.decoder = GraphDecoder(model.hierarchy, miss_cost, model.rule, torch.device("cpu"))
        self.keys = keys
        graph_of(self.model.hierarchy, torch.device("cpu"))  # built before the tracing, it is held once
        self.to("cpu", torch.float32, memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probs = self.model(dict(zip(self.keys, inputs)) if self.keys else inputs[0] if len(inputs) == 1 else inputs)
        return probs, self.model.head.graph.marginals(probs), self.decoder(probs, self.model.head.graph)


def export(
    model: HierarchicalClassifier, path: PathLike, miss_cost: PerLabel | str | None = None, example: Any = None
) -> Path:
    """Write one float32 graph from the backbone's input to `probs`, `marginals` and `labels`, for any batch size.

    Args:
        model: One whose rule is `hirom`, `non_empty`, `one_path` or `complete`.
        path: An `.onnx` file, or a `.pt2` file for `torch.export`.
        miss_cost: At which the graph decodes. Default: the model's own.
        example: For a model without a preprocessor, a batch: a tensor, or a tuple or dictionary of them.

    Returns:
        The path of a JSON file beside it, with the label names, the preprocessing, and three made-up examples with
        their answers. A transformer's tokenizer is written beside it too.

    >>> hr.export(hr.HierarchicalClassifier(hr.Linear(4), h), "model.pt2").name
    'model.pt2.json'
    """
    path = Path(path)
    cost = model.resolve_miss_cost(miss_cost)
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise InputError(f"cannot export to {path}: the name must end in .onnx, or in .pt2 for torch.export")
    if not can_decode_on_graph(model.hierarchy, cost, model.rule if model.rule in RULES_ON_GRAPH else "hirom"):
        raise InputError(
            "on a DAG, an exported graph takes no confusion_costs, and needs miss costs that never rise from a parent "
            "to its child; give the parents at least their children's, or export at one miss_cost"
        )
    if model.rule not in RULES_ON_GRAPH:
        raise InputError(
            f"an exported graph decodes by hirom, non_empty, one_path or complete, and the model's rule is {model.rule}"
        )
    if any(isinstance(part, TextEncoder) and part.config["window"] for part in model.modules()):
        raise InputError("a protein encoder reads a sequence in a loop over windows, which cannot be exported")

    examples = _example_inputs(model, example)
    inputs = {name: tensor for name, (tensor, _) in examples.items()}
    shapes = (tuple(dict.fromkeys(range(len(free)), Dim.DYNAMIC) for _, free in examples.values()),)
    graph = _Graph(model, cost, list(example) if isinstance(example, Mapping) else None)

    description = {
        "names": model.hierarchy.names,
        "titles": model.hierarchy.titles,
        "edges": model.hierarchy.edges,
        "miss_cost": cost if isinstance(cost, float) else cost.tolist(),
        "inputs": {name: [*free, *x.shape[len(free) :]] for name, (x, free) in examples.items()},
        "outputs": OUTPUTS,
        "columns": model.schema and model.schema.columns,
        "preprocessor": _described(model.preprocessor),
        "examples": _answered_examples(model, graph, inputs, is_given=example is not None),
    }
    texts = {"json": json.dumps(description)}
    if isinstance(tokens := getattr(model.preprocessor, "encoded", model.preprocessor), TokenPreprocessor):
        texts["tokenizer.json"] = tokens.tokenizer.to_str()

    with ExitStack() as files:
        for ending, text in texts.items():
            files.enter_context(replacing(path.with_name(f"{path.name}.{ending}"))).write_text(text, "utf-8")

        write = _write_program if path.suffix.lower() == ".pt2" else _write_onnx
        write(graph, inputs, shapes, files.enter_context(replacing(path)))

    return path.with_name(f"{path.name}.json")


def _write_program(graph: _Graph, inputs: dict[str, Tensor], shapes: Any, path: Path) -> None:
    program = torch.export.export(graph, tuple(inputs.values()), dynamic_shapes=shapes)
    program.example_inputs = None  # they may be a user's rows
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of this machine's files
    torch.export.save(program, path)


def _write_onnx(graph: _Graph, inputs: dict[str, Tensor], shapes: Any, path: Path) -> None:
    require("onnxscript", "onnx")
    if sum(tensor.nbytes for tensor in graph.state_dict().values()) > ONNX_BYTES:
        raise InputError("one ONNX file holds 2 GB, and the model is larger; export to .pt2")

    for chatty in ("torch.onnx", "onnxscript"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=OUTPUTS,
            dynamic_shapes=shapes,
            opset_version=ONNX_OPSET,
            verbose=False,
        )

    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's files
    program.save(path, external_data=False)


def _example_inputs(model: HierarchicalClassifier, example: Any) -> Example:
    if example is not None:
        return _given_inputs(example)
    if model.preprocessor:
        return model.preprocessor.example()

    config: Any = {} if is_from_transformers(model.backbone) else getattr(model.backbone, "config", {})
    if "in_features" not in config:
        raise InputError("this model has no preprocessor to show its input: call hr.export with an example batch")
    return {"x": (torch.zeros(3, config["in_features"]), ["rows"])}


def _given_inputs(example: Any) -> Example:
    """Three rows, since export takes a size of 1 for fixed. A tokenizer's tensors may have any length too."""
    if isinstance(example, tuple | list):
        example = {f"x{number}": tensor for number, tensor in enumerate(example)}
    tensors = example if isinstance(example, Mapping) else {"x": example}
    if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError("the example must be a tensor, or a tuple or dictionary of tensors")

    axes = ["rows", "tokens"] if "input_ids" in tensors else ["rows"]
    rows = {name: torch.cat([tensor[:1]] * 3).cpu() for name, tensor in tensors.items()}
    return {name: (x.float() if x.is_floating_point() else x, axes[: x.ndim]) for name, x in rows.items()}


def _answered_examples(
    model: HierarchicalClassifier, graph: _Graph, inputs: dict[str, Tensor], is_given: bool
) -> dict[str, Any]:
    """As `rows` where the model has columns, and otherwise as the graph's `inputs`. None of them is a user's."""
    schema = None if is_given else model.schema
    kinds = schema and (schema.columns or ({"image": "image"} if schema.kind == "image" else None))

    given: dict[str, Any]
    if schema and schema.kind != "scores" and kinds and set(kinds.values()) <= KINDS and model.preprocessor:
        rows = made_up_rows(kinds, model.hierarchy)
        raw = [
            {name: base64.b64decode(own) if kinds[name] == "image" else own for name, own in row.items()}
            for row in rows
        ]
        x = model.prepare(raw)
        given, tensors = {"rows": rows}, list(x) if isinstance(x, tuple) else [x]
    else:
        tensors = [_made_up_like(x) if is_given or x.is_floating_point() else x for x in inputs.values()]
        given = {"inputs": {name: x.tolist() for name, x in zip(inputs, tensors)}}

    with torch.no_grad():
        _, marginals, labels = graph(*tensors)

    values, columns = marginals.topk(min(SHOWN_MARGINALS, len(model.hierarchy)))
    names = np.array(model.hierarchy.names, object)[columns.numpy()]
    likeliest = [dict(zip(*row)) for row in zip(names.tolist(), values.tolist())]
    return given | {"labels": model.hierarchy.names_of(labels), "marginals": likeliest}


def _made_up_like(x: Tensor) -> Tensor:
    return (torch.arange(x.numel()) % 5 / 4).view(x.shape) if x.is_floating_point() else torch.ones_like(x)


def _described(value: Any) -> Any:
    if isinstance(value, Preprocessor):
        saved = [field.name for field in fields(value) if field.metadata.get("is_saved", True)]
        return {"type": type(value).__name__, **{name: _described(getattr(value, name)) for name in saved}}

    # JSON has no infinity, and the largest float does the same job.
    return np.nan_to_num(value).tolist() if isinstance(value, np.ndarray) else value
