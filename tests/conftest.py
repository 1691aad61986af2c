import os

import pytest
import torch
from kit import FAMILIES, call, make_data, make_model, stage1_flags


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ |= {"CAT2REAL_CACHE": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # compiling UMAP takes a minute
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
