import json
import shutil

import numpy as np
import pytest
from kit import call, make_data, pattern
from PIL import Image

from cat2real import Recognizer, UserError
from cat2real.recognition.rule import Case, Promise, Rule, fit_rule


def as_cases(rows):
    return [Case(*row) for row in rows]


@pytest.mark.parametrize("seed", range(5))
def test_the_rule_keeps_its_precision_on_fresh_cases(seed):
    rng = np.random.default_rng(seed)

    def cases(count, share_right):
        right = rng.random(count) < share_right
        scores, gaps = rng.normal(0.6 + 0.15 * right, 0.08), rng.normal(0.04 + 0.06 * right, 0.03)
        return np.column_stack([scores, gaps, right, range(count)])

    rule, _, coverage = fit_rule(as_cases(cases(2000, 0.85)), as_cases(cases(2000, 0)), [], 0.95, 0.3)
    present, missing = cases(14_000, 0.85), cases(6000, 0)
    fresh = np.concatenate([present, missing])
    assert fresh[rule.accepts(fresh[:, 0], fresh[:, 1]), 2].mean() == pytest.approx(0.958, abs=0.012)
    assert rule.accepts(present[:, 0], present[:, 1]).mean() == pytest.approx(coverage, abs=0.03)


def test_calibration_charges_for_the_noise_in_its_count_of_errors():
    apart = [Case(0.9, 0.1, i >= 4, i) for i in range(100)]  # 96 / (100 + 1.64 x √4) = 0.9295
    assert fit_rule(apart, [], [], 0.92, 0)[1] == pytest.approx(0.96)
    with pytest.raises(UserError, match="the most is 0.930"):
        fit_rule(apart, [], [], 0.94, 0)
    together = [Case(0.9, 0.1, i >= 4, i // 4) for i in range(100)]  # of one product: 96 / (100 + 1.64 x 4)
    with pytest.raises(UserError, match="the most is 0.901"):
        fit_rule(together, [], [], 0.92, 0)


def test_a_few_real_strangers_outweigh_many_simulated_ones():
    present = [Case(score, 0.1, True, i) for i, score in enumerate(np.linspace(0.6, 0.9, 900))]
    hidden = [Case(0.3, 0.1, False, i) for i in range(900)]
    strangers = [Case(0.65, 0.1, False, 1000 + i) for i in range(45)]  # 3/5 of the missing fifth, and not 1/21
    assert fit_rule(present, hidden, [], 0.95, 0.2)[0].accepts(0.62, 0.1)
    assert not fit_rule(present, hidden, strangers, 0.95, 0.2)[0].accepts(0.65, 0.1)


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)


def test_without_calibration_nothing_is_ok(shop):
    assert "ok" not in {p.status for p in Recognizer(shop.file).predict([pattern(0), noise(0)])}
    with pytest.raises(UserError, match="12 crops cannot support.*at least 19"):
        call("recognize", "calibrate", "--index", shop.file, "--data", shop.data)


def test_a_calibrated_index_rejects_strangers_and_noise(shop):
    shop.calibrate()
    assert "coverage 100.0%" in shop.capsys.readouterr().out
    found = Recognizer(shop.file).predict([pattern(0, 12), pattern(77), *map(noise, range(20))])
    assert [prediction.status for prediction in found] == ["ok"] + ["unknown"] * 21


def test_a_wide_gap_does_not_vouch_for_a_low_score():
    rng = np.random.default_rng(0)
    right, wrong = (
        np.column_stack([rng.uniform(0.7, 0.9, 99), rng.uniform(low, low + 0.1, 99), [low > 0] * 99, range(99)])
        for low in (0.2, 0)
    )
    rule = fit_rule(as_cases(right), as_cases(wrong), [], 0.95, 0.2)[0]
    assert rule.accepts(0.75, 0.3) and not rule.accepts(0.4, 0.4)


def test_index_calibrates_by_itself_and_again_when_outgrown(shop, tmp_path):
    for products in (6, 8):
        shop.data = make_data(tmp_path / f"{products}", products, ["test"] * 10 + ["val"] * 6)
        shop.index()
        assert f"calibrated on {6 * products} validation crops" in shop.messages
        assert f"target {95 if products == 6 else 90}.0%" in shop.messages  # the last target is kept
        statuses = [row["status"] for row in shop.predict(*(f"p{p}-0" for p in range(products)))]
        assert "ok" in statuses
        shop.index()
        assert "calibrated" not in shop.messages
        call("recognize", "calibrate", "--index", shop.file, "--precision", 0.9)


def test_an_outgrown_rule_vouches_for_nothing(shop, tmp_path):
    shop.calibrate()
    shutil.rmtree(shop.folder / "more")
    shop.data = make_data(tmp_path / "larger", 8)
    shop.index()
    assert shop.predict("p7-8")[0]["status"] == "guess" and "outgrown" in shop.messages


def test_an_assortment_accepts_no_more_than_the_whole_catalog(shop):
    shop.calibrate()
    recognizer, crops = Recognizer(shop.file), [pattern(2 * p, 12, p) for p in range(6)]
    for only in (["p2"], ["p2", "p4"]):
        statuses = [prediction.status for prediction in recognizer.predict(crops, only=only)]
        assert statuses == ["ok" if f"p{p}" in only else "unknown" for p in range(6)]


def test_an_assortment_settles_a_shared_packshot(shop):
    shop.calibrate()
    shop.edit(lambda rows: [*rows, dict(rows[0], product_id="twin")])
    shop.index()
    whole, narrowed = (Recognizer(shop.file).predict([pattern(0)], only=only)[0] for only in (None, ["twin", "p1"]))
    assert (whole.status, narrowed.status, narrowed.matches[0].product_id) == ("ambiguous", "ok", "twin")


def test_copies_of_training_photos_do_not_set_the_threshold(shop, tmp_path):
    more = make_data(tmp_path / "more", splits=["val"] * 16)  # the first six of each product were trained on
    for path in (more / "images").glob("p?-[0-5].png"):
        Image.open(path).resize((64, 64), Image.Resampling.LANCZOS).save(path, "JPEG", quality=95)
    call("recognize", "calibrate", "--index", shop.file, "--data", more)
    assert "leaving out 30 crops" in shop.capsys.readouterr().err


def test_evaluate_scores_what_is_deployed(shop, tmp_path):
    shop.calibrate()
    pattern(77).save(shop.data / "images/p0-8.png")  # is rejected
    pattern(4, 12).save(shop.data / "images/p1-8.png")  # is taken for p2
    call("evaluate", "--index", shop.file, "--json", tmp_path / "e.json", "--report", tmp_path / "e.html")
    figures = json.loads((tmp_path / "e.json").read_text())
    assert figures["statuses"] == {"ok": 11, "unknown": 1}
    assert (figures["precision"], figures["coverage"]) == pytest.approx((1000 / 11, 1100 / 12))
    assert (figures["per_product"]["p2"]["precision"], figures["per_product"]["p0"]["coverage"]) == pytest.approx(
        (200 / 3, 50)
    )


@pytest.mark.parametrize("share, least", [(0.1, 0.5), (0.24, 0.5), (0.4, 0.7), (0.54, 0.7), (0.6, None), (0.99, None)])
def test_a_photo_with_more_unlisted_packs_gets_a_stricter_rule(share, least):
    promise = Promise(Rule(1, 0, 0.5), 0.2, [(0.5, Rule(1, 0, 0.7)), (0.8, None)])
    assert next((score for score in (0.4, 0.5, 0.6, 0.7, 1) if promise.accepts(score, 0, share)), None) == least


def test_the_unlisted_share_is_that_of_the_labelled_crops_unless_it_is_given(shop, tmp_path):
    more = make_data(tmp_path / "more", 12, ["test"] * 10 + ["val"] * 10)  # the index has six of these products
    for flags, share in (([], "50%"), (["--missing-share", 0.1], "10%")):
        call("recognize", "calibrate", "--index", shop.file, "--data", more, "--precision", 0.5, *flags)
        assert f"if {share} show a product that the catalog lacks" in shop.capsys.readouterr().out
