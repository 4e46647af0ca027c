"""What a new process does while its kernels are not yet compiled."""

import os
import signal
import subprocess
import sys

import httpx
import pytest

from hirom_torch._util import jit

from .. import samples

NOTICE = "Compiling kernels"

PAUSING = """
import sys, time
from numba.core import event
from hirom_torch.cli import main

class Swallowing:
    def __del__(self):  # what is raised here is lost, as in LLVM's callbacks
        print("paused", file=sys.stderr, flush=True)
        time.sleep(120)

class Pause(event.Listener):
    passes = 0

    def on_start(self, _):
        self.passes += 1
        if self.passes == 50:
            Swallowing() if {swallows} else print("paused", file=sys.stderr, flush=True)
            for _ in range(12_000):
                time.sleep(0.01)

    def on_end(self, _):
        pass

event.register("numba:run_pass", Pause())
sys.exit(main())
"""


def command(*arguments, cache, program=("-m", "hirom_torch")):
    """A shell ignores Ctrl-C in the commands that it runs in the background."""
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    samples.texts(60).to_csv(folder / "rows.csv", index=False)
    samples.hirom("fit", "--data.train", folder / "rows.csv", "--out", folder / "model")
    return folder / "model", folder / "rows.csv"


@pytest.mark.slow
def test_kernels_are_compiled_once_with_one_notice(files, tmp_path):
    arguments = ["predict", *files, "--out", tmp_path / "out.csv"]
    messages = [command(*arguments, cache=tmp_path / "cache").communicate()[1] for _ in range(2)]
    assert [own.count(NOTICE) for own in messages] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("number, status", [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_while_compiling_gives_the_usual_status(number, status, swallows, files, tmp_path):
    arguments, program = ["predict", *files, "--out", tmp_path / "out.csv"], ["-c", PAUSING.format(swallows=swallows)]
    with command(*arguments, cache=tmp_path / "cache", program=program) as process:
        next(line for line in process.stderr if line == "paused\n")
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()

    assert process.returncode == status
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_a_stop_that_a_kernel_turns_into_another_error_is_still_a_stop(monkeypatch):
    def kernel(*_):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise SystemError("returned a result with an exception set")

    monkeypatch.setattr("hirom_torch.cli._run", kernel)
    assert samples.hirom("inspect", "a.csv", fails=True).status == 143


@pytest.mark.slow
def test_the_server_compiles_before_it_listens(files, tmp_path):
    with command("serve", files[0], "--port", 0, cache=tmp_path) as server:
        try:
            address = next(line for line in server.stderr if "Listening" in line).split()[-1]
            compiled = sorted(tmp_path.rglob("*.nbc"))
            for options in ({}, {"top_k": 3}, {"explain": True}):
                body = {"rows": [{"text": "green tea"}, {"text": "a knife"}], **options}
                assert httpx.post(f"{address}/predict", json=body, timeout=60, trust_env=False).status_code == 200
        finally:
            server.terminate()

    assert compiled and sorted(tmp_path.rglob("*.nbc")) == compiled


def test_the_last_resort_for_the_cache_is_a_folder_that_nobody_else_can_write(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = jit._private_temporary_folder()
    assert os.stat(folder).st_mode & 0o777 == 0o700

    os.chmod(folder, 0o777)
    with pytest.raises(PermissionError):
        jit._private_temporary_folder()

    os.rename(folder, tmp_path / "planted")
    os.chmod(tmp_path / "planted", 0o700)
    os.symlink(tmp_path / "planted", folder)
    with pytest.raises(PermissionError):
        jit._private_temporary_folder()
