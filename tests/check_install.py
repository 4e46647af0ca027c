"""Do what a new user does: the README's install with no lock, in a new environment, and then its first commands.
It then installs the same code as a wheel and from a git URL.

It takes minutes and gigabytes, so `make unlocked` runs it and `make test` does not. It needs only Python's own library.
"""

import csv
import os
import random
import re
import shlex
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text("utf-8")
THINGS = {"green tea": "Drinks > Tea", "dark coffee": "Drinks > Coffee", "wood saw": "Tools > Saws"}
ASK_THE_HUB = """
import huggingface_hub as hub
hub.get_hf_file_metadata(hub.hf_hub_url("sentence-transformers/all-MiniLM-L6-v2", "config.json"), timeout=5)
"""
NEEDING_EXTRAS = {
    "serve": "hirom serve model",
    "onnx": "hirom export model --out model.onnx",
    "skos": "hirom inspect shop.ttl",
    "text": "hirom fit --data.train products.csv --out other --model.encoder ./encoder",
}


class User:
    """With a clone, an environment, and caches that are empty."""

    def __init__(self, home):
        self.clone, self.work = home / "clone", home / "work"
        self.work.mkdir()
        listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
        for name in (name for name in listed if (ROOT / name).is_file()):
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.clone / name)

        venv.create(home / "env", with_pip=True)
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.environment["PATH"] = f"{home / 'env/bin'}{os.pathsep}{os.environ['PATH']}"
        self.environment |= {name: str(home / name) for name in ("HF_HUB_CACHE", "HIROM_FEATURES")}

    def attempt(self, command, folder=None, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(
            shlex.split(command), cwd=folder or self.work, env=self.environment | variables, **options
        )

    def run(self, command, folder=None, **variables):
        print("$", command, flush=True)
        done = self.attempt(command, folder, **variables)
        assert done.returncode == 0 and "Traceback" not in done.stdout, done.stdout
        return done.stdout


def in_readme(start):
    return re.search(rf"(?m)(?:^|`)({re.escape(start)}[^#`\n]*)", README)[1].strip()


def write_products(folder):
    """A fifth of the rows have no telling word, so that the fit has a reason to try the sentence encoder."""
    rng = random.Random(0)
    with open(folder / "products.csv", "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["text", "labels"])
        for number, (thing, label) in enumerate([*THINGS.items()] * 70):
            words = ["".join(rng.choices("abdeiklmnoprstu", k=7)) for _ in range(3)]
            rows.writerow([" ".join([thing, *words] if number % 5 else words), label])
    (folder / "new.csv").write_text("\n".join(["text", *(f"fine {thing}" for thing in THINGS)]))


def fit_and_predict(user, **variables):
    """What the fit said."""
    said = user.run(in_readme("hirom fit"), **variables)
    user.run(in_readme("hirom predict"), **variables)
    with open(user.work / "labelled.csv", encoding="utf-8-sig") as file:
        assert [row["labels"] for row in csv.DictReader(file)] == [*THINGS.values()]
    return said


def check_text_fits(user):
    write_products(user.work)
    said = fit_and_predict(user, HF_HUB_OFFLINE="1")
    assert "No sentence encoder is tried: cannot load" in said, said

    has_hub = user.attempt(f"python -c {shlex.quote(ASK_THE_HUB)}").returncode == 0
    print("The hub answers." if has_hub else "The hub does not answer, so the sentence encoder stays untested.")
    said = fit_and_predict(user)
    assert not has_hub or "Trying the sentence encoder" in said, said


def check_lightning_config(user):
    (user.clone / "experiment.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", README)[1])
    said = user.run(in_readme("python train.py fit"), user.clone)
    assert float(re.search(r"Accuracy on [\d,]+ held-out rows: (\d\.\d+)", said)[1]) > 0.8, said


def check_without_extras(user):
    user.run("pip uninstall --yes fastapi uvicorn peft sentence-transformers tokenizers transformers")
    fit_and_predict(user)

    (user.work / "shop.ttl").write_text("@prefix skos: <http://www.w3.org/2004/02/skos/core#> .")
    for extra, command in NEEDING_EXTRAS.items():
        said = user.attempt(command).stdout
        assert f'pip install ".[{extra}]"' in said and "Traceback" not in said, said


def check_wheel_and_git_url(user):
    """Each replaces the package alone, and runs outside the clone."""
    git = "git -c user.name=user -c user.email=user@localhost"
    for command in ("pip wheel --no-deps --wheel-dir dist .", "git init", "git add .", f"{git} commit -m all"):
        user.run(command, user.clone)

    (user.work / "loop.py").write_text(re.search(r"(?s)```python\n(.*?)```", README)[1])
    for source in (*user.clone.glob("dist/*.whl"), f"git+{user.clone.as_uri()}"):
        user.run(f"pip install --no-deps --force-reinstall {shlex.quote(str(source))}")
        user.run("python loop.py")
        fit_and_predict(user)


def main():
    with tempfile.TemporaryDirectory() as home:
        user = User(Path(home))
        if index := os.environ.get("TORCH_INDEX"):
            user.run(f"pip install --no-deps --index-url {index} torch torchvision")
        print(user.run(in_readme('pip install ".'), user.clone).partition("Successfully installed")[2].strip())

        user.run(in_readme("hirom demo"))
        check_text_fits(user)
        check_lightning_config(user)
        check_without_extras(user)
        check_wheel_and_git_url(user)
        print("A new install works.")


if __name__ == "__main__":
    main()
