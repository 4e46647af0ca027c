"""Install the wheel and a git URL into new environments, and fit and predict outside the checkout.

This takes minutes and gigabytes, so it is not part of `make test`. It checks the last commit.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


NEEDING_EXTRAS = {
    "serve": "serve model",
    "onnx": "export model --out model.onnx",
    "skos": "inspect shop.ttl",
    "text": "fit --data.train shop.csv --out other --model.encoder ./encoder",
}


def check_missing_extras(hirom, folder):
    Path(folder, "shop.ttl").write_text("@prefix skos: <http://www.w3.org/2004/02/skos/core#> .")
    for extra, command in NEEDING_EXTRAS.items():
        said = subprocess.run([hirom, *command.split()], cwd=folder, capture_output=True, text=True).stderr
        assert f'pip install ".[{extra}]"' in said and "Traceback" not in said, said


def main():
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command):
            subprocess.run(command, cwd=scratch, check=True)

        # The pip that Python 3.11 brings refuses a git URL without a host.
        url, bin_folder = f"git+{ROOT.as_uri().replace('://', '://localhost', 1)}", Path(scratch, "env/bin")
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", url)
        wheel = next(Path(scratch).glob("*.whl")).as_uri()
        venv.create(bin_folder.parent, with_pip=True)
        Path(scratch, "shop.csv").write_text("text,labels\n" + "green tea,Drinks > Tea\nwood saw,Tools > Saws\n" * 10)
        Path(scratch, "new.csv").write_text("text,labels\nblack tea,Drinks > Tea\nhand saw,Tools > Saws\n")

        for extras in ("", "[text,onnx,skos,serve]"):
            for source in (wheel, url):
                run(bin_folder / "pip", "install", "--quiet", "--no-compile", f"hirom_torch{extras} @ {source}")
                run(bin_folder / "hirom", "fit", "--data.train", "shop.csv", "--out", "model")
                run(bin_folder / "hirom", "predict", "model", "shop.csv", "--out", "labelled.csv")
                assert "1,Drinks > Tea" in Path(scratch, "labelled.csv").read_text()

                run(bin_folder / "hirom", "diagnose", "model", "new.csv", "--miss_costs", "1")
                run(bin_folder / "hirom", "download")
                if extras:
                    run(bin_folder / "hirom", "export", "model", "--out", "model.onnx")
                else:
                    check_missing_extras(bin_folder / "hirom", scratch)

                run(bin_folder / "pip", "uninstall", "--quiet", "--yes", "hirom_torch")
                print(f"ok: hirom_torch{extras} from {source}", flush=True)


if __name__ == "__main__":
    main()
