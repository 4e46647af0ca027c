"""`hirom compare`."""

import json
from argparse import Namespace
from functools import partial

from .._util.files import refuse_overwriting
from ..data.writers import TABLES, check_output, write_records
from ..evaluation.comparing import comparison, models_in
from .evaluate import TITLES
from .shared import files, labelled_rows, open_model, print_table


def run(options: Namespace) -> None:
    if options.out:
        check_output(options.out, TABLES)
        refuse_overwriting(options.out, files(options))

    open_folder = partial(open_model, backbone=options.backbone, device=options.device)
    olds, news = (models_in(side, open_folder) for side in (options.old, options.new))
    sources = [labelled_rows(options, model) for model in olds + news]
    table, changed = comparison(olds, news, sources, options.miss_cost, options.rule)

    if options.out:
        fields = {name: list[str] if name.startswith(("old", "new", "truth")) else str for name in changed}
        records = changed.map(lambda cell: list(cell) if isinstance(cell, tuple) else cell).to_dict("records")
        write_records(options.out, records, fields, sources[0].schema.options.label_separator)

    if options.json:
        print(json.dumps(table.attrs | {"scores": table.to_dict("index")}, indent=2))
        return

    miss_cost = "per label, as in OLD" if table.attrs["miss_cost"] is None else f"{table.attrs['miss_cost']:.4g}"
    seeds = f", means of {len(olds)} and {len(news)} models" * (len(olds + news) > 2)
    print(f"{table.attrs['rows']:,} rows, both answered at miss cost {miss_cost}{seeds}\n")
    lines = [[TITLES[name].strip(), *values] for name, *values in table.itertuples()]
    print_table(["", "OLD", "NEW", "difference", "95% from", "to"], lines)
    print(f"\n{table.attrs['verdict']}")
