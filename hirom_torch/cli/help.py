"""What `--help` says beyond the options. The training commands' own parser takes seconds to import."""

from ..data.options import summary_of

EXAMPLES = {
    "hirom": [
        "fit --data.train products.csv --out model",
        "evaluate model test.csv",
        "predict model new.csv --out labelled.csv",
    ],
    "demo": ["demo --out digits"],
    "fit": [
        "fit --data.train products.csv --out model",
        "fit --data.train offers.csv --data.text_columns '[name, description]' \\\n"
        "      --data.label_column category --data.hierarchy taxonomy.tsv --out model",
        "fit --data.train photos/ --out model",
    ],
    "validate": ["validate --config experiment.yaml"],
    "test": ["test --data.test test.csv --out model"],
    "audit": ["audit --data.train products.csv --out suspects.xlsx"],
    "evaluate": ["evaluate model test.csv"],
    "compare": ["compare last_month model test.csv --out changed.csv", "compare 'runs/flat_*' 'runs/ours_*' test.csv"],
    "predict": [
        "predict model new.csv --out labelled.csv",
        "predict model new.csv --out review.xlsx --top_k 3 --keep_columns",
    ],
    "diagnose": [
        "diagnose model held_out.csv",
        "diagnose model held_out.csv --precision 0.95 --save",
        "diagnose --config fit.yaml --out report.html",
    ],
    "tree": ["tree sites.csv --target presence"],
    "inspect": ["inspect products.csv", "inspect taxonomy.tsv products.csv"],
    "serve": ["serve model --port 8000"],
    "export": ["export model --out model.onnx"],
    "download": ["download eisen_FUN"],
}

_READING = (
    *("text_columns", "label_column", "level_columns", "labels", "feature_columns", "image_column", "id_column"),
    *("group_column", "label_separator", "path_separator", "encoding"),
)
_DATA = {
    "--data.train FILE": "a table, an image folder, a FASTA or ARFF file, ...",
    "--data.hierarchy FILE": "default: the tree of the labels' paths, such as 'Home > Knives'",
    **{f"--data.{name} X": summary_of(name) for name in _READING},
}
_MODEL = {
    "--model.backbone NAME": "svm, tree, ngram, mlp, linear, timm/NAME or a Hugging Face model; default: scorers",
    "--model.encoder NAME": "an encoder to add to the n-grams, or none; default: a small one, if it gains",
    "--model.exclusive true|false": "one path a row; default: if hardly any training row has two",
}
_CONFIG = {"--config FILE": "a YAML file with these options"}
_SCORING = {
    "--out DIR": "the model folder",
    "--ckpt_path FILE": "a checkpoint to score in place of the finished model",
    "--miss_cost COST": "with the other options of evaluate",
    **_CONFIG,
}

# Each with its summary, and the options that most users need.
TRAINING_COMMANDS = {
    "fit": (
        "train a model",
        {
            "--out DIR": "the model folder to write",
            **_DATA,
            "--data.val FILE": "rows to validate on; default: some of the training rows",
            **{f"--data.{name} X": summary_of(name) for name in ("weight_column", "score_columns")},
            "--data.stream true": "keep the rows on disk, and train a network end to end",
            **_MODEL,
            "--model.lora_rank N": "fine-tune a pretrained backbone by LoRA",
            "--model.freeze true|false": "false fine-tunes a pretrained backbone as one network",
            "--model.epochs N": "passes over the rows, for a network",
            "--model.miss_cost COST": "a number, balanced or best_f1 (the default)",
            "--init_from MODEL": "start from an earlier model, whose labels may have changed",
            "--resume": "go on from the checkpoint of a fit that was stopped",
            "--trainer.devices N": "how many GPUs or processes",
            **_CONFIG,
        },
    ),
    "validate": (
        "score a model or checkpoint on a config's validation rows",
        {**_SCORING, "--data.train FILE": "the rows of the fit", "--data.val FILE": "default: those it held out"},
    ),
    "test": (
        "score a model or checkpoint on a config's test rows",
        {**_SCORING, "--data.test FILE": "the rows to score"},
    ),
    "audit": (
        "list the training rows whose labels are probably wrong",
        {
            "--out FILE": "a .csv, .tsv, .xlsx, .jsonl or .parquet file; or .html, which shows images",
            **_DATA,
            **_MODEL,
            "--folds N": "each takes one fit; default: 5",
            **_CONFIG,
        },
    ),
}


def epilog(command: str) -> str:
    examples = "\n".join(f"  hirom {example}" for example in EXAMPLES[command])
    return f"examples:\n{examples}"
