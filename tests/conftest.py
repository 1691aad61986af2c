import logging
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack
from unittest import mock

import bays
import httpx
import pytest
import torch
from kit import FAMILIES, Shop, call, command, make_data, make_model, stage1_flags

from cat2real import Recognizer
from cat2real.model.encoder import Encoder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ |= {"CAT2REAL_CACHE": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only test_gpu.py uses a GPU
    os.environ["no_proxy"] = "127.0.0.1,localhost"
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # compiling UMAP takes a minute
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def one_thread():
    """UMAP sets the process's number of threads, which would change the rounding in later tests."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {family: make_model(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


@pytest.fixture(scope="session")
def trained(models, tmp_path_factory):
    """A folder with all three stages' files, and their data in data/. Not to be changed."""
    out = tmp_path_factory.mktemp("trained")
    (out / "unseen.txt").write_text("p5\n")
    flags = stage1_flags(models["dinov2"], make_data(out / "data"), out)
    call("stage1", *flags, "--exclude-products", out / "unseen.txt")
    call("stage2", "--ckpt", out / "enc1.pt")
    call("stage3", "--ckpt", out / "enc2.pt")
    return out


@pytest.fixture
def shop(trained, data, tmp_path, capsys):
    (tmp_path / "shop").mkdir()
    shutil.copy(trained / "enc3.pt", tmp_path / "shop/enc.pt")
    shop = Shop(tmp_path / "shop", data, capsys)
    assert shop.index()["embedded"] == 12
    return shop


@pytest.fixture(scope="session")
def detector(models, tmp_path_factory):
    """On a random backbone and after three steps, it finds boxes but no products."""
    out = tmp_path_factory.mktemp("detector")
    flags = ["--data", make_data(out / "data"), "--backbone", models["dinov2"], "--steps", 3]
    call("recognize", "train-detector", *flags, "--out", out / "detector.pt")
    return out / "detector.pt"


@pytest.fixture
def notes(caplog):
    """What the library has said, for tests that run no command."""
    log = logging.getLogger("cat2real")
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "cat2real"):
        log.propagate = False
        yield caplog
    log.removeHandler(caplog.handler)


@pytest.fixture
def serve(shop):
    """Starts the real command on a free port of loopback, and gives its process and a client for it."""
    with ExitStack() as stack:

        def serve(*flags):
            line = command("recognize", "serve", "--index", shop.file, "--port", 0, *flags)
            process = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process, stack.enter_context(httpx.Client(base_url=process.stdout.readline().strip(), timeout=60))

        yield serve


@pytest.fixture(scope="session")
def store(models, tmp_path_factory):
    """The index of the products of bays.py. Not to be changed."""
    with mock.patch.object(Encoder, "unfinished", bays.by_pixels):
        return bays.make_store(tmp_path_factory.mktemp("store"), models["dinov2"])


@pytest.fixture
def exact(monkeypatch):
    """Whatever detector and model are named, they are those of bays.py."""
    monkeypatch.setattr("cat2real.recognition.recognizer.load_detector", lambda *_: bays.Exact())
    monkeypatch.setattr(Encoder, "unfinished", bays.by_pixels)


@pytest.fixture
def bay_service(store, exact, tmp_path):
    """The service in this process, on a copy of that index and its data. Gives a client and the data folder."""
    import uvicorn

    from cat2real.service.app import make_app

    folder = shutil.copytree(store.parent, tmp_path / "store")
    call("recognize", "index", "--index", folder / "index", "--data", folder)
    app = make_app(Recognizer(folder / "index", detector="exact"), folder, None)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
            yield client, folder
        server.should_exit = server.force_exit = True
        thread.join()
