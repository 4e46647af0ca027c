"""Each rule beside a reference from the same run, on the CPU and on a GPU if there is one."""

from functools import partial

import torch

import hirom_torch as hr
from hirom_torch.heads.sigmoid import base_logits
from hirom_torch.hierarchy.passes import LabelGraph

from .common import median_seconds, print_table
from .sets import files_of

ROWS = 4096
MISS_COST = 50


def problem(name):
    """Each logit is the label's conditional base rate, plus standard normal noise."""
    rows = hr.read_data(files_of(name).train)
    target = rows.hierarchy.encode(rows.labels)
    base = base_logits(target.sum(0), LabelGraph(rows.hierarchy).eligible(target).sum(0))
    noise = torch.randn(ROWS, len(base), generator=torch.Generator().manual_seed(0))
    return rows.hierarchy, (base + noise).sigmoid()


def measure(h, probs):
    def seconds(work):
        return median_seconds(lambda: (work(), probs.is_cuda and torch.cuda.synchronize()))

    decode, gains = (partial(hr.decode, probs, h, MISS_COST), hr.gains(hr.marginals(probs, h), h, MISS_COST).float())
    references = {"probs > 0.5": seconds(lambda: probs > 0.5), "sort": seconds(probs.sort)}
    cases = [
        ("default rule", decode, "probs > 0.5"),
        ("exact budget of 10", partial(decode, 10), "sort"),
        ("`best_set`", partial(hr.best_set, gains, h), "sort"),
        *(
            (f"rule `{rule}`", partial(decode, rule=rule), "sort")
            for rule in ["cssa", "top_down", "path", "leaf", "complete"]
        ),
        *[("rule `h_loss`", partial(decode, rule="h_loss"), "sort")] * h.is_tree,
    ]
    times = {title: seconds(work) for title, work, _ in cases}
    times["rule `f1`"] = seconds(partial(hr.decode, probs[:128], h, rule="f1")) * ROWS / 128
    against = {title: reference for title, _, reference in cases} | {"rule `f1`": "sort"}
    found = {
        title: f"{t * 1e3:,.1f} ms, {t / references[against[title]]:.2f}x `{against[title]}`"
        for title, t in times.items()
    }
    return found | {"default rule, one row": f"{seconds(partial(hr.decode, probs[0], h, MISS_COST)) * 1e6:.0f} µs"}


def main():
    problems = {name: problem(name) for name in ("cellcycle_FUN", "cellcycle_GO")}
    hierarchy, probs = problems["cellcycle_GO"]
    labels = hr.read_data(files_of("cellcycle_GO").train).labels
    problems["cellcycle_GO"] = hierarchy.conditioned_on(hierarchy.encode(labels)), probs  # as `fit` does

    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {torch.get_num_threads()} threads\n")
        tree, *dags = (measure(h, probs.to(device)) for h, probs in problems.values())
        print_table(
            ["Operation", *problems], [[title, tree[title], *(dag.get(title) for dag in dags)] for title in tree]
        )


if __name__ == "__main__":
    main()
