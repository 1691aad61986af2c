"""prepare.py, and the ways to install."""

import io
import os
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from kit import ROOT, call, pattern, read_csv, shell

from cat2real import UserError
from cat2real.data.loading import load_data


@pytest.fixture
def server():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        texts = {
            "classes.csv": "Class,ID,Coarse,Coarse ID,Image,Text\n"
            "Pink-Lady,0,Apple,0,/i/0.png,/i/0.txt\nKiwi,1,Kiwi,1,/i/1.png,/i/1.txt\n",
            "train.txt": "i/2.png, 1, 1\n",
            "val.txt": "i/3.png, 0, 0\n",
            "test.txt": "i/4.png, 0, 0\n",
            "i/0.txt": "Söt,\ncrisp",
            "i/1.txt": "Green",
        }
        for name, text in texts.items():
            files.writestr(f"repo-master/dataset/{name}", text)
        for i in range(5):
            with files.open(f"repo-master/dataset/i/{i}.png", "w") as file:
                pattern(i).save(file, "PNG")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/gone" else 200)
            self.end_headers()
            self.wfile.write(archive.getvalue()[: 500 if self.path == "/cut" else None])

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_grocery_download_and_source(server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    out = tmp_path / "grocery"
    for path in ("/gone", "/cut"):
        with pytest.raises(UserError, match="cannot download.*--source"):
            call("prepare", "grocery", "--url", server + path, "--out", out)
    call("prepare", "grocery", "--url", server, "--out", out)
    assert read_csv(out / "catalog.csv")[0] == dict(
        product_id="Pink-Lady", image="dataset/i/0.png", category="Apple", name="Pink Lady"
    )
    assert read_csv(out / "queries.csv")[0] == dict(image="dataset/i/2.png", product_id="Kiwi", split="train")
    assert read_csv(out / "descriptions.csv")[0]["caption"] == "Söt, crisp" and not load_data(out).lost
    with pytest.raises(UserError, match="--overwrite"):
        call("prepare", "grocery", "--url", server, "--out", out)
    call("prepare", "grocery", "--source", out, "--out", tmp_path / "copy")
    assert read_csv(tmp_path / "copy/queries.csv") == read_csv(out / "queries.csv")


def test_generated_store(tmp_path):
    call("prepare", "demo", "--out", tmp_path)
    data, unseen = load_data(tmp_path), set((tmp_path / "unseen.txt").read_text().split())
    assert (len(data.catalog.ids), len(data.catalog.images), len(unseen)) == (32, 96, 8)
    assert not unseen & {crop.product for crop in data.crops["train"]} and unseen < {
        c.product for c in data.crops["test"]
    }
    assert 0 < sum(crop.product not in crop.path for crop in data.crops["train"]) < 20  # wrong labels


PROGRAM = """
import common, sys
from cat2real import Recognizer
from PIL import Image
print(Recognizer("i.sqlite").predict([Image.open(sys.argv[1])])[0].matches[0].product_id)
assert __import__("common").MINE
"""


def test_wheel_runs_outside_the_checkout(trained, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    assert shell(*pip, "--target", tmp_path / "site", ROOT).returncode == 0
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "cat2real"}
    options = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    launcher = tmp_path / "site/bin/cat2real"
    assert shell(launcher, "stage3", "--ckpt", trained / "enc2.pt", "--out", ".", **options).returncode == 0
    assert "top-1 100.0" in shell(launcher, "evaluate", "--ckpt", "enc3.pt", "--report", "r.html", **options).stdout
    flags = ["--ckpt", "enc3.pt", "--data", trained / "data", "--index", "i.sqlite"]
    assert "embedded: 12" in shell(launcher, "recognize", "index", *flags, **options).stdout
    assert (tmp_path / "site/cat2real/service/page/main.js").exists()
    (tmp_path / "common.py").write_text("MINE = True")  # the caller's own module of one of our names
    result = shell(sys.executable, "-c", PROGRAM, trained / "data/images/p2-8.png", **options)
    assert (result.returncode, result.stdout) == (0, "p2\n"), result.stderr


def test_prepare_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "queries.csv").write_text("mine")
    with pytest.raises(UserError, match="queries.csv is in the way"):
        call("prepare", "demo", "--out", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("queries.csv", "mine")]
