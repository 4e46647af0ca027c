"""Run the notebooks and store their results, and copy the first one's picture into the manual."""

import base64
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parent
PICTURE = FOLDER.parent / "docs/images/one-row.png"


def refresh(path):
    with tempfile.TemporaryDirectory() as scratch:
        notebook = nbclient.execute(nbformat.read(path, 4), cwd=scratch, record_timing=False)

    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress and notices name this machine's files
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
        outputs = [output.get("data", {}) for cell in refresh(path).cells for output in cell.get("outputs", [])]
        if path.name.startswith("1-"):
            PICTURE.write_bytes(base64.b64decode(next(data["image/png"] for data in outputs if "image/png" in data)))
