"""Install the wheel and a git URL into new environments, and run the demo outside the checkout.

This takes minutes and gigabytes, so it is not part of `make test`. It checks the last commit.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main():
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command):
            subprocess.run(command, cwd=scratch, check=True)

        # The pip that Python 3.11 brings refuses a git URL without a host.
        url, bin_folder = f"git+{ROOT.as_uri().replace('://', '://localhost', 1)}", Path(scratch, "env/bin")
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", url)
        wheel = next(Path(scratch).glob("*.whl")).as_uri()
        venv.create(bin_folder.parent, with_pip=True)
        for extras in ("", "[text,onnx]"):
            for source in (wheel, url):
                run(bin_folder / "pip", "install", "--quiet", "--no-compile", f"hirom_torch{extras} @ {source}")
                run(bin_folder / "hirom", "demo", "--out", "demo")
                run(bin_folder / "hirom", "diagnose", "demo", "demo/test.csv", "--miss_costs", "1")
                run(bin_folder / "hirom", "download")
                if extras:
                    run(bin_folder / "hirom", "export", "demo", "--out", "demo.onnx")
                run(bin_folder / "pip", "uninstall", "--quiet", "--yes", "hirom_torch")
                print(f"ok: hirom_torch{extras} from {source}", flush=True)


if __name__ == "__main__":
    main()
