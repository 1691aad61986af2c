"""The review page, in headless Chromium."""

import os
import shutil

import pytest
from kit import pattern, shelf_of
from playwright.sync_api import expect, sync_playwright

from cat2real import Recognizer
from cat2real.data.annotations.reviews import reviewed_crops

BROWSER = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
NAME = "<script>document.title = 'ran'</script>"


@pytest.fixture
def page():
    if not BROWSER:
        pytest.skip("install Chromium, or name it in $CHROMIUM")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=BROWSER).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def settled(page, message):
    expect(page.locator("#message")).to_contain_text(message, timeout=30_000)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=30_000)


def test_a_shelf_is_corrected_and_the_index_learns_it(shop, serve, page, tmp_path):
    shop.edit(lambda rows: [row | {"name": NAME} if row["product_id"] == "p4" else row for row in rows])
    shop.index()
    shelf, (first, stranger) = shelf_of([2, 77])
    shelf.save(tmp_path / "shelf.png")
    assert Recognizer(shop.file).predict([pattern(77)])[0].matches[0].product_id != "p4"
    process, client = serve()
    page.goto(str(client.base_url))
    settled(page, "")
    page.check("#are-shelves")
    page.set_input_files("#files", tmp_path / "shelf.png")
    settled(page, "Added 1 photo")

    def drag(x1, y1, x2, y2):
        frame = page.locator("#canvas").bounding_box()
        scale = frame["width"] / shelf.width
        page.mouse.move(frame["x"] + x1 * scale, frame["y"] + y1 * scale)
        page.mouse.down()
        page.mouse.move(frame["x"] + x2 * scale, frame["y"] + y2 * scale, steps=3)
        page.mouse.up()

    drag(*first)
    settled(page, "Saved the new box")
    page.keyboard.press("1")
    settled(page, "Saved 1 crop: product 1")

    drag(stranger[0] - 2, *stranger[1:3], stranger[3] - 1)  # a little off, and then put right by the keyboard
    settled(page, "Saved the new box")
    for key in ("ArrowRight", "ArrowRight", "Shift+ArrowLeft", "Shift+ArrowLeft", "Shift+ArrowDown"):
        page.keyboard.press(key)
    settled(page, "Saved the box")
    page.keyboard.press("x")
    settled(page, "not a product")
    page.keyboard.press("u")
    settled(page, "Undone")
    page.keyboard.press("/")
    page.keyboard.type("script")
    page.keyboard.press("Enter")
    expect(page.locator("#found button")).to_be_focused()
    page.keyboard.press("Enter")
    settled(page, f"Saved 1 crop: {NAME}")

    process.kill()
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(str(serve()[1].base_url))
    expect(page.locator(".box.labelled")).to_have_text(["product 1", NAME], timeout=30_000)
    assert page.title() == "cat2real review" and page.evaluate("() => document.documentElement.scrollWidth") <= 360
    assert [(item.picture.box, item.picture.product) for item in reviewed_crops(shop.data)] == [
        (first, "p1"),
        (stranger, "p4"),
    ]
    shop.index()
    assert Recognizer(shop.file).predict([pattern(77)])[0].matches[0].product_id == "p4"
