import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import hirom_torch as hr
from hirom_torch.data import datasets

from ..samples import hirom


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the loopback address that serves it."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("HIROM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_files_are_checked_cached_and_mended(server, tmp_path, monkeypatch):
    (folder, address), content = server, b"@data\n"
    source = datasets.Source("clus/toy.train.arff", hashlib.sha256(content).hexdigest(), f"{address}/toy")
    monkeypatch.setattr(datasets, "sources", lambda: {"toy": [source]})
    cached = tmp_path / "cache/clus/toy.train.arff.gz"
    assert "404" in hirom("download", "toy", fails=True).err
    (folder / "toy").write_bytes(b"something else")
    assert "SHA-256" in hirom("download", "toy", fails=True).err and not cached.exists()
    (folder / "toy").write_bytes(content)
    assert str(cached) in hirom("download", "TOY").out
    assert "Fetching" not in hirom("download", "toy").err
    cached.write_bytes(b"damaged")
    assert datasets.locate("toy").train == [cached] and gzip.decompress(cached.read_bytes()) == content


def test_addresses_and_hashes_are_the_known_ones(real_data):
    known = {tuple(line.split("\t")) for line in (real_data / "downloads.tsv").read_text().splitlines()[1:]}
    assert {source for files in datasets.sources().values() for source in files} == known


def test_the_published_files_and_goemotions_grouping(server, real_data, tmp_path):
    folder, address = server
    for name in ("goemotions", "Enron"):
        for source in datasets.sources()[name]:
            (folder / source.file).parent.mkdir(parents=True, exist_ok=True)
            plain, packed = real_data / source.file, real_data / f"{source.file}.gz"
            (folder / source.file).write_bytes(
                plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
            )
        hirom("download", name, "--mirror", address)
    ours, theirs = (hr.read_data(root / "goemotions/test.csv.gz") for root in (tmp_path / "cache", real_data))
    assert ours.ids == theirs.ids and all(a == b for a, b in zip(ours.inputs, theirs.inputs) if '"' not in a)
    assert list(map(sorted, ours.labels)) == list(map(sorted, theirs.labels))
