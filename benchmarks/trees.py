"""The 14-penalty sweep on swiss16, without cross-validation, beside R's rpart. Needs Rscript and rpart."""

import subprocess

import pandas as pd

import hirom_torch as hr
from hirom_torch.diagnostics.trees.sweep import PENALTIES

from .common import data_folder, median_seconds

R_SWEEP = """
library(rpart)
arguments <- commandArgs(TRUE)
sites <- read.csv(arguments[1])
sweep <- function() for (penalty in as.numeric(arguments[-1])) rpart(
  factor(presence) ~ ., sites, method = "class",
  parms = list(split = "information", loss = matrix(c(0, penalty, 1, 0), 2)),
  control = rpart.control(xval = 0, maxcompete = 0))
sweep()
cat(median(replicate(5, system.time(sweep())[["elapsed"]])))
"""

if __name__ == "__main__":
    path = data_folder() / "presence/swiss16.csv"
    sites = pd.read_csv(path)
    ours = median_seconds(lambda: hr.penalty_sweep(sites.drop(columns="presence"), sites["presence"], folds=0), 2)
    theirs = float(subprocess.check_output(["Rscript", "-e", R_SWEEP, path, *map(str, PENALTIES)]))
    print(f"ours {ours:.2f} s, rpart {theirs:.2f} s: {ours / theirs:.2f} of its time")
