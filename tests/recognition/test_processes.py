"""index and predict under torchrun."""

import pytest
from kit import read_csv, shelf_of, torchrun


def test_two_processes_index_and_predict_as_one_does(shop, detector, tmp_path):
    (shop.data / "images/p3-7.png").write_bytes(b"broken")
    index = ["--index", tmp_path / "shared"]
    result = torchrun("recognize", "index", *index, "--ckpt", shop.folder / "enc.pt", "--data", shop.data)
    assert result.stdout.count("embedded: 12") == 1, result.stderr
    (tmp_path / "shelves").mkdir()
    for i in range(3):
        shelf_of([i, 2, 4, 6])[0].save(tmp_path / f"shelves/{i}.png")
    for inputs in ([shop.data / "images"], [tmp_path / "shelves", "--detector", detector, "--confidence", 0.01]):
        result = torchrun("recognize", "predict", *index, *inputs, "--out", tmp_path / "shared.csv")
        assert result.returncode == 0, result.stderr
        shared, alone = read_csv(tmp_path / "shared.csv"), shop.predict(*inputs)
        assert alone and [(r["image"], r["status"], r["product_id"]) for r in shared] == [
            (r["image"], r["status"], r["product_id"]) for r in alone
        ]
        assert [float(r["score"] or 0) for r in shared] == pytest.approx(
            [float(r["score"] or 0) for r in alone], abs=2e-4
        )
