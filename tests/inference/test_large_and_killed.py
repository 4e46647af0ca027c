"""The largest cell that a file may have, and a writer that is killed."""

import subprocess
import sys
import tracemalloc

import numpy as np

from hirom_torch._util.files import replacing
from hirom_torch.inputs import NgramPreprocessor

KILLED = """
import os, sys
from hirom_torch._util.files import replacing
with replacing(sys.argv[1]) as scratch:
    scratch.write_text("half")
    os._exit(9)
"""


def test_the_next_writer_removes_what_a_killed_one_left_but_not_what_a_live_one_holds(tmp_path):
    out = tmp_path / "answers [1].csv"
    subprocess.run([sys.executable, "-c", KILLED, out], check=False)
    assert list(tmp_path.iterdir()) and not out.exists()

    with replacing(out) as slow:
        slow.write_text("slow")
        with replacing(out) as quick:
            quick.write_text("quick")

    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "slow"


def test_a_long_text_takes_under_a_hundred_bytes_a_character():
    ngrams = NgramPreprocessor.fit(np.array(["green tea", "black tea"], object))
    short = ngrams(["green tea green"])

    tracemalloc.start()
    long = ngrams(["green tea " * 100_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 100 * 1_000_000
    assert long[0].tolist() == short[0].tolist()
