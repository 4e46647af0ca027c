"""`hirom predict`."""

import os
from argparse import Namespace

import torch
import torch.distributed as dist

from .._util.devices import choose_device
from .._util.files import refuse_overwriting
from ..inference.files import predict_file
from .shared import decoding_options, files, open_model, read_options


def run(options: Namespace) -> None:
    refuse_overwriting(options.out, [options.label_costs])
    is_sharded = "TORCHELASTIC_RUN_ID" in os.environ
    device = choose_device(options.device)
    if is_sharded and device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    model = open_model(options.model, options.backbone, str(device))
    reading = read_options(options, model.schema)
    decoding = decoding_options(options, model)
    if is_sharded:
        dist.init_process_group("gloo")

    rows = predict_file(
        model,
        files(options),
        options.out,
        reading,
        options.batch_size,
        top_k=options.top_k,
        keep_columns=bool(options.keep_columns),
        explain=bool(options.explain),
        only=options.only,
        exclude=options.exclude,
        min_familiarity=options.min_familiarity,
        cafa=bool(options.cafa),
        time_limit=options.time_limit,
        **decoding,
    )
    if is_sharded:
        dist.barrier()
        dist.destroy_process_group()

    if rows:
        print(f"Wrote {rows:,} rows to {options.out}")
