"""The scripts under experiments/ that users run on their own data."""

import re

import torch
from kit import edit_csv, make_data, pattern

from experiments import holdout


def test_holdout_scores_products_that_it_never_trained_on_and_no_test_photo(models, tmp_path, capsys):
    data = make_data(tmp_path / "data", 16, ["train"] * 10 + ["val", "test"])
    pattern(99).save(data / "wrong.png")
    edit_csv(
        data / "queries.csv", lambda rows: [r | {"image": "wrong.png"} if r["split"] == "test" else r for r in rows]
    )
    trained = []
    for fold in "01":
        places = ["--data", data, "--out", tmp_path / fold, "--backbone", models["siglip"]]
        holdout.main([*map(str, places), "--fold", fold, "--preset", "best", "--epochs", "1"])
        trained.append(set(torch.load(tmp_path / fold / "enc3.pt", weights_only=True)["products"]))
        output = capsys.readouterr().out
        assert re.search(r"crowding 0.4 +\| 100.0 +\| 100.0", output) and output.count("--crowding") == 6
    assert len(trained[0]) == len(trained[1]) == 12 and len(trained[0] | trained[1]) == 16
