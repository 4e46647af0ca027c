"""The options of every command but the training ones, which LightningCLI describes."""

import argparse
from functools import partial
from typing import Any, NoReturn

from .. import __version__
from .._util.limits import REQUEST_BYTES
from ..data.options import summary_of
from ..errors import usage_error
from .help import TRAINING_COMMANDS, epilog

USUAL_READING = ("id_column", "labels", "encoding", "sheet", "label_column", "text_columns", "level_columns")
RARE_READING = (
    *("label_separator", "path_separator", "label_names", "unlisted_rows", "weight_column", "image_column"),
    *("label_columns", "lists_are_paths", "literal_labels", "format", "delimiter", "decimal", "quotes"),
    "skip_unreadable",
)


class PlainParser(argparse.ArgumentParser):
    """Its errors are one message, and two dashes may be an option's value."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise usage_error(message, self._option_string_actions)

    def _get_values(self, action: argparse.Action, texts: list[str]) -> Any:
        is_dashes = action.option_strings and texts == ["--"]
        return self._get_value(action, "--") if is_dashes else super()._get_values(action, texts)


class _Parser(PlainParser):
    """With `is_short`, its help leaves out the options that few users need."""

    def __init__(self, is_short: bool, prog: str, **options: Any) -> None:
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32, width=100)
        super().__init__(prog, formatter_class=layout, epilog=epilog(prog.split()[-1]), add_help=False, **options)
        self.is_short = is_short
        self.add_argument("-h", "--help", action="help", help="show the usual options; --help_all shows every one")

    def parse_known_args(self, *args: Any, **options: Any) -> Any:
        """A command's own parser reports what is left over, since it alone knows what may have been meant."""
        parsed, left_over = super().parse_known_args(*args, **options)
        if left_over:
            self.error(f"unrecognized arguments: {' '.join(left_over)}")
        return parsed, []


def build_parser(has_short_help: bool = False) -> argparse.ArgumentParser:
    parser = _Parser(has_short_help, "hirom", description="Give rows their labels from a tree or a DAG.")
    parser.add_argument("--version", action="version", version=__version__)
    commands: Any = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, arguments: str = "") -> _Parser:
        return commands.add_parser(
            name,
            is_short=has_short_help,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=" ".join(["hirom", name, *arguments.split(), "[options]"]),
        )

    demo = command("demo", "train on handwritten digits, and see what the miss cost does")
    demo.add_argument("--out", help="a folder for the model, its data and a picture")

    for name, (summary, usual_options) in TRAINING_COMMANDS.items():
        _add_for_help(command(name, summary), usual_options)

    evaluate = command("evaluate", "score a model on labelled rows, beside a feature-blind baseline", "MODEL FILE")
    _add_model_and_file(evaluate)
    add_scoring(evaluate)

    compare = command("compare", "score two models on the same rows, and say which is better", "OLD NEW FILE")
    compare.add_argument("old", metavar="OLD", help="a model folder, or a pattern such as 'runs/a_*' for several seeds")
    compare.add_argument("new", metavar="NEW", help="the same")
    _add_backbone(compare)
    _add_file(compare)
    compare.add_argument("--miss_cost", type=miss_cost, help="a number, balanced or best_f1; default: that of OLD")
    compare.add_argument("--rule", help="as in evaluate; default: each model's own")
    compare.add_argument("--out", help="a table for the rows whose answer changed")
    _add_json(compare)

    predict = command("predict", "label the rows of a file", "MODEL FILE --out FILE")
    _add_model_and_file(predict)
    predict.add_argument("--out", required=True, help="a .csv, .tsv, .xlsx, .jsonl, .parquet or .npz file")
    predict.add_argument("--top_k", type=count, help="also give this many labels in the order of their probability")
    _add_flag(predict, "--keep_columns", "copy the input's columns, so that a corrected sheet can go back into fit")
    _add_flag(predict, "--explain", "add the words or columns that spoke for each answer")
    predict.add_argument("--only", type=names, help="answer from these branches alone, as '[Shoes, Bags]'")
    predict.add_argument("--exclude", type=names, help="never answer from these branches")
    predict.add_argument("--min_familiarity", type=float, help="rows below it get no label, as 0.05")
    _add_flag(predict, "--cafa", "write CAFA's three columns: protein, term and score")
    _add_decoding(predict)
    predict.add_argument("--time_limit", type=float, default=10.0, help="seconds a row, for a budget on a DAG")

    summary = "show how much can be automated, where a model errs, and which miss cost to use"
    diagnose = command("diagnose", summary, "MODEL FILE")
    _add_model_and_file(diagnose)
    diagnose.add_argument("--out", default="report.html", help="the HTML report (default: %(default)s)")
    diagnose.add_argument("--config", metavar="FILE", help="a fit's config, in place of MODEL and FILE")
    add_goals(diagnose)

    _add_tree(command("tree", "fit a readable tree at each penalty, and recommend one", "FILE --target COLUMN"))

    inspect = command("inspect", "summarise a hierarchy, a data file or a model", "SOURCE [FILE]")
    inspect.add_argument("source", metavar="SOURCE", help="a hierarchy, a data file or a model folder")
    inspect.add_argument("data", nargs="?", metavar="FILE", help="labelled rows, to count rare and unseen labels")
    inspect.add_argument("--rare", type=count, default=5, help="a label with fewer rows than this is rare")
    inspect.add_argument("--hierarchy_options", type=mapping, help="as in fit, such as '{format: edges}'")
    _add_reading(inspect)
    _add_json(inspect)

    serve = command("serve", "answer requests over HTTP", "MODEL")
    _add_model(serve)
    serve.add_argument("--host", default="127.0.0.1", help="default: this machine alone; there is no login")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes any that is free")
    serve.add_argument("--max_bytes", type=count, default=REQUEST_BYTES, help="the largest body (default: %(default)s)")
    serve.add_argument("--device", default="auto", help="default: a GPU if there is one")

    export = command("export", "write a model and its default decoder as one graph", "MODEL --out FILE")
    _add_model(export)
    export.add_argument("--out", required=True, help="an .onnx file, or a .pt2 file for torch.export")
    export.add_argument("--miss_cost", type=miss_cost, help="default: the model's own")

    download = command("download", "fetch a public data set into the cache", "[NAME]")
    download.add_argument("name", nargs="?", metavar="NAME", help="leave it out to list the sets")
    download.add_argument("--out", help="another folder than the cache")
    download.add_argument("--mirror", help="an address that serves the same files")
    return parser


def _add_for_help(parser: _Parser, options: dict[str, str]) -> None:
    for option, summary in options.items():
        name, _, value = option.partition(" ")
        form: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
        parser.add_argument(name, help=summary, **form)


def add_goals(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--mean_labels", type=float, help="goal: this many labels a row, in place of best micro-F1")
    goal.add_argument("--miss_rate", type=float, help="goal: miss at most this share of a row's labels, as 0.1")
    goal.add_argument("--precision", type=float, help="goal: accept the rows that are right this often, as 0.95")
    parser.add_argument("--confidence", type=float, default=0.9, help="of that guarantee (default: %(default)s)")
    parser.add_argument("--miss_costs", type=numbers, help="the miss costs to try, as [0.5, 1, 2]")
    parser.add_argument("--rows", type=names, help="the ids of rows to draw")
    _add_flag(parser, "--save", "store the recommendation in the model: its miss cost, or what to accept")
    _add_json(parser)


def _add_tree(parser: _Parser) -> None:
    parser.add_argument("file", metavar="FILE")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--target", metavar="COLUMN", help="a column with two values")
    target.add_argument("--label", help="in hierarchical data, one label; rows that lack its parents are left out")
    parser.add_argument("--hierarchy", help="with --label, a hierarchy file")
    parser.add_argument("--positive", help="the target's value that means presence")
    parser.add_argument("--penalties", type=numbers, help="as [1, 5, 20]; default: 14 from 1 to 200")
    parser.add_argument("--penalised", choices=["fn", "fp"], default="fn", help="misses, or false alarms")
    parser.add_argument("--criterion", choices=["information", "gini"], default="information")
    parser.add_argument("--predictors", type=names, help="the columns to use; default: all others")
    parser.add_argument("--categorical", type=names, help="columns of numbers that are categories")
    parser.add_argument("--minsplit", type=count, default=20, help="the fewest rows in a node that is split")
    parser.add_argument("--minbucket", type=count, default=7, help="the fewest rows in a leaf")
    parser.add_argument("--maxdepth", type=count, default=30)
    parser.add_argument("--maxsurrogate", type=int, default=5)
    parser.add_argument("--cp", type=float, default=0.01, help="the share of the root's cost that a split must save")
    parser.add_argument("--folds", type=int, default=10, help="for cross-validation; 0 for none")
    wrong = "the largest share of wrong calls (iPrCMT) that a recommended tree may have"
    parser.add_argument("--max_error", type=float, default=0.01, help=wrong)
    enough = "how near the best share of the class in pure leaves (iLCPT) is enough"
    parser.add_argument("--coverage", type=float, default=0.95, help=enough)
    parser.add_argument("--compare", type=numbers, help="two penalties whose trees are drawn side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="the HTML report (default: report.html, or none with --json)")
    _add_reading(parser)
    _add_json(parser)


def _add_model(parser: _Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder that hirom fit or model.save wrote")
    _add_backbone(parser)


def _add_backbone(parser: _Parser) -> None:
    parser.add_argument("--backbone", help="for a module of your own, what builds it, as my_package.make_model")


def _add_model_and_file(parser: _Parser) -> None:
    _add_model(parser)
    _add_file(parser)
    parser.add_argument("--batch_size", type=count, help="rows at a time")


def _add_file(parser: _Parser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="+", help="data files or image folders")
    parser.add_argument("--device", default="auto", help="default: a GPU if there is one")
    _add_reading(parser)


def _add_reading(parser: _Parser) -> None:
    forms: dict[str, dict[str, Any]] = {
        **dict.fromkeys(["label_column", "image_column"], {"type": name_or_names}),
        **dict.fromkeys(["text_columns", "level_columns", "label_columns"], {"type": names}),
        **dict.fromkeys(["lists_are_paths", "skip_unreadable"], {"action": "store_const", "const": True}),
        **dict.fromkeys(["literal_labels", "quotes"], {"type": yes_or_no, "nargs": "?", "const": True}),
    }

    group = parser.add_argument_group("reading the file", "Columns default to those that a model was trained on.")
    for name in USUAL_READING + RARE_READING:
        summary = argparse.SUPPRESS if parser.is_short and name in RARE_READING else summary_of(name)
        group.add_argument(f"--{name}", metavar="X", help=summary, **forms.get(name, {}))


def add_scoring(parser: argparse.ArgumentParser) -> None:
    _add_decoding(parser)
    ignored = "labels to leave out of average precision, in place of the three top Gene Ontology terms"
    parser.add_argument("--ignore_labels", type=names, help=ignored)
    _add_flag(parser, "--include_seen", "also score rows that the model saw in training, which flatters it")
    _add_json(parser)


def _add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--miss_cost", type=miss_cost, help="a number, balanced or best_f1; default: the model's own")
    parser.add_argument("--max_labels", type=int, help="the most labels in a row, ancestors included")
    parser.add_argument(
        "--rule",
        help="hirom, non_empty, one_path, complete, cssa, cssa_baseline, top_down, h_loss, path, leaf or f1; "
        "default: the model's own",
    )
    parser.add_argument(
        "--label_costs", help="a table with the column label, and cost or miss_cost; or true, answered and cost"
    )


def _add_json(parser: argparse.ArgumentParser) -> None:
    _add_flag(parser, "--json", "print JSON in place of a table")


def _add_flag(parser: Any, name: str, summary: str) -> None:
    parser.add_argument(name, action="store_true", default=None, help=summary)


def names(text: str) -> list[str]:
    """`[a, b]`, or one name. Every item stays text, so that the id 01 is not the number 1."""
    if isinstance(text, list):  # a config's parser checks a value again
        return text
    items = _yaml(text, as_text=True) if text.lstrip().startswith("[") else [text]
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(text)
    return items


def name_or_names(text: str) -> list[str] | str:
    return names(text) if text.lstrip().startswith("[") else text


def mapping(text: str) -> dict[str, Any]:
    return dict(_yaml(text))


def _yaml(text: str, as_text: bool = False) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except yaml.YAMLError:
        raise ValueError(text) from None


def numbers(text: str) -> list[float]:
    if isinstance(text, list):  # a config's parser checks a value again
        return text
    return [float(item) for item in text.strip("[] ").replace(",", " ").split()]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more; found {text}")
    return int(text)


def miss_cost(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false; found {text}")
    return text.lower() == "true"
