"""What every kind of input does, and the steps of the preprocessor that it fits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from .._util.progress import log
from ..data import copies
from ..data.frames import Chunk
from ..data.options import ReadOptions
from ..data.provenance import Digest, contents_of
from ..data.rows import Rows, Schema, object_array
from ..errors import InputError
from ..recipe import Recipe

Example = dict[str, tuple[Tensor, list[str]]]
"""The backbone's inputs by name, each with the names of its leading axes that may have any size."""

Vocabulary = Literal["small", "full", "light"]
"""A network needs few features in all. Scorers afford many, and on large data want few in each row."""


@dataclass(eq=False, repr=False)
class Preprocessor(ABC):
    """From raw inputs to what a backbone takes. Fields hold NumPy arrays or JSON values, and are all that is saved.

    For a network that is trained from scratch, `prepare` gives float32 features of shape (rows, `width`).
    """

    batch_size: ClassVar[int] = 1024  # for prediction
    is_sparse: ClassVar[bool] = False  # whether `batch` gives bags of features
    reads_files: ClassVar[bool] = False  # whether `batch` is slow enough to need worker processes

    @property
    def width(self) -> int:
        """The number of features."""
        raise NotImplementedError(f"{type(self).__name__} needs an encoder, or a width")

    @abstractmethod
    def accept(self, raw: Any) -> Any:
        """Check what a user hands to `predict`, and give it the form that readers return."""

    def prepare(self, inputs: Any) -> Any:
        """The work worth doing once for rows that are used many times. The result is indexed by row."""
        return inputs

    def batch(self, prepared: Any, training: bool = False) -> Any:
        """What the backbone takes, for some prepared rows."""
        return torch.from_numpy(prepared)

    def __call__(self, raw: Any) -> Any:
        return self.of_inputs(self.accept(raw))

    def of_inputs(self, inputs: Any) -> Any:
        """What the backbone takes, for rows that are used once."""
        return self.batch(self.prepare(inputs))

    def with_views(self, inputs: Any, keeps_plain: bool = False) -> "Preprocessor":
        """One that gives several versions of each row side by side, for an ensemble, and then perhaps the plain one."""
        return self

    def signatures(self, inputs: Any) -> np.ndarray:
        """By which `data.copies` finds near copies of a row. By default it finds only equal ones."""
        return copies.of_exact(row.tobytes() for row in np.asarray(self.prepare(inputs)))

    def content_of(self, row: Any) -> bytes:
        """By which an encoder's features for it are cached."""
        return repr(getattr(row, "columns", row)).encode(errors="surrogatepass")

    def count_cut(self, inputs: Any) -> int:
        """The rows that are too long to be read whole."""
        return 0

    def lengths(self, inputs: Any) -> np.ndarray | None:
        """Each row's length, if batches are padded to their longest row."""
        return None

    def example(self) -> Example:
        """A batch of three rows, for export."""
        return {"x": (torch.zeros(3, self.width), ["rows"])}


@dataclass(frozen=True)
class BackboneChoice:
    """What decides how inputs are prepared. `backbone` is the recipe's, or else the kind's default."""

    backbone: str | nn.Module
    recipe: Recipe
    device: torch.device
    label_texts: Sequence[str] = ()
    vocabulary: Vocabulary = "small"


class Fitted(NamedTuple):
    """A preprocessor, and the pretrained encoder that it feeds, if there is one."""

    preprocessor: Preprocessor
    encoder: nn.Module | None = None


class Variants(NamedTuple):
    """Copies of one row that each lack one part, and the names of those parts."""

    parts: list[str]
    inputs: Any


class InputKind(ABC):
    """Recognises its data in tables and in memory, and fits a preprocessor to it.

    Attributes:
        default_backbone: Its pretrained encoder, or the network that is trained on it end to end.
        has_bags: Whether it can give sparse features, for linear models and neighbours.
        keeps_whole_rows: Whether a model holds its training rows unasked, since comparing with them is the method.
        comes_in_bursts: Whether rows whose embeddings are close are likely to show the same thing, as photos are.
        preprocessors: Those that it fits, by the names under which they are saved.
    """

    default_backbone: ClassVar[str] = "mlp"
    has_bags: ClassVar[bool] = False
    keeps_whole_rows: ClassVar[bool] = False
    comes_in_bursts: ClassVar[bool] = False
    preprocessors: ClassVar[dict[str, type[Preprocessor]]]

    @abstractmethod
    def fit(self, inputs: Any, schema: Schema, choice: BackboneChoice) -> Fitted:
        """Whatever is fitted comes from the training rows."""

    def main_kind(self, schema: Schema) -> "InputKind":
        """That of the text or image, where a table stands beside it."""
        return self

    def reads_text(self, schema: Schema) -> bool:
        """Whether its rows hold words."""
        return False

    def reads_images(self, schema: Schema) -> bool:
        return False

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        """The schema of a table that holds this kind. The frame lacks the columns of labels and ids."""
        return None

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> Any:
        """The inputs of some rows of a table: a DataFrame, a CSR array or a NumPy array."""
        raise InputError(f"{source} holds table data, but the model takes {schema.kind} data")

    def claim_values(self, values: Any, options: ReadOptions) -> Schema | None:
        """The schema of a list, an array or a sparse matrix that holds this kind."""
        return None

    def from_values(self, values: Any) -> Any:
        return object_array(list(values))

    def select(self, frame: pd.DataFrame, schema: Schema) -> Any:
        """What the preprocessor accepts, from a DataFrame that was handed to `predict`."""
        locations = [f"row {row}" for row in range(len(frame))]
        return self.from_table(Chunk(frame, locations), schema, ReadOptions(), "the data")

    def select_records(self, records: list[dict[str, Any]], schema: Schema) -> Any:
        return self.select(pd.DataFrame(records, dtype=object), schema)

    def check(self, rows: Rows, options: ReadOptions) -> Rows:
        """Refuse or drop the rows of a file that cannot be used, before the long work."""
        return rows

    def lacks_input(self, inputs: Any, schema: Schema) -> np.ndarray:
        """The rows that the model would have nothing to look at in."""
        return np.zeros(inputs.shape[0], bool)

    def without_each_part(self, row: Any, schema: Schema) -> Variants:
        """For explanations. `row` is the inputs of one row."""
        raise InputError(f"explain gives the words or columns behind an answer, and {schema.kind} data has neither")

    def digest(self, inputs: Any, schema: Schema) -> Digest:
        """By which the same inputs are recognised later."""
        return Digest().add(inputs)

    def row_contents(self, inputs: Any, schema: Schema) -> Iterable[bytes]:
        """By which each single row is recognised."""
        return contents_of(inputs)


def require_input(lacking: np.ndarray, location: Callable[[int], str] = "row {}".format) -> None:
    if lacking.any():
        raise InputError(f"{location(int(lacking.argmax()))} has no image, and no other input")


def report_cut(count: int, rows: int) -> None:
    if count:
        found = f"{count:,} of {rows:,} rows are longer than the encoder reads, and it sees only their start"
        log.info("%s. A fit with a larger --model.max_tokens reads more, and n-grams read all.", found)


def require_plain_backbone(schema: Schema, choice: BackboneChoice, *others: str) -> None:
    """For inputs that no pretrained encoder reads."""
    if choice.backbone not in ("mlp", "linear", *others) and not isinstance(choice.backbone, nn.Module):
        raise InputError(f"for {schema.kind} data the backbone must be mlp or linear; found {choice.backbone!r}")
