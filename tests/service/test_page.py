"""The page in headless Chromium, as a phone and at a desk, on a drawn shelf of 120 small packs."""

import os
import re
import shutil
import socket
import subprocess
import time

import httpx
import pytest
from bays import NAMES, barcode, draw
from kit import ROOT, call, png, read_csv, write_csv
from PIL import ImageFilter
from playwright.sync_api import expect, sync_playwright

from cat2real.data.annotations.reviews import open_labels, reviewed_crops

BROWSER = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
DEVICES = {
    "phone": dict(viewport=dict(width=390, height=780), has_touch=True, is_mobile=True),
    "desk": dict(viewport=dict(width=1280, height=800), has_touch=True),
}
SHELVES = [[(4 * row + i // 5) % 24 for i in range(20)] for row in range(5)] + [[100] * 5 + [20, 21, 22] * 5]


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("install Chromium, or name it in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--host-resolver-rules=MAP *.test 127.0.0.1"])


@pytest.fixture(params=DEVICES)
def page(request, browser, bay_service):
    with browser.new_context(**DEVICES[request.param], base_url=str(bay_service[0].base_url)) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto("/")
        settled(page)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert not errors


@pytest.fixture
def shelf(page):
    page.set_input_files("#files", file("hylla.png", draw(SHELVES)))
    expect(page.locator("button.box")).to_have_count(120, timeout=30_000)
    settled(page)
    return page


def file(name, image):
    return dict(name=name, mimeType="image/png", buffer=image if isinstance(image, bytes) else png(image))


def settled(page, message=""):
    expect(page.locator("#message")).to_contain_text(message, timeout=30_000)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=30_000)


def choose(page, number):
    page.locator("button.box").nth(number).tap()
    expect(page.locator("button.box").nth(number)).to_have_class(re.compile("chosen"))
    settled(page)


def touch(page, *paths):
    """Each finger goes from its first point to its second."""
    session = page.context.new_cdp_session(page)
    for step in range(7):
        points = [dict(x=x + (u - x) * step / 6, y=y + (v - y) * step / 6) for (x, y), (u, v) in paths]
        session.send("Input.dispatchTouchEvent", dict(type="touchMove" if step else "touchStart", touchPoints=points))
    session.send("Input.dispatchTouchEvent", dict(type="touchEnd", touchPoints=[]))
    page.wait_for_timeout(600)  # Chromium takes a tap right after a swipe for the end of it


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def changes(folder):
    with open_labels(folder) as db:
        return db.execute("SELECT count(*) FROM changes").fetchone()[0]


def labels(folder):
    return [item.picture.product or item.verdict for item in reviewed_crops(folder)]


def test_a_shelf_can_be_read_and_looking_changes_nothing(shelf, bay_service, tmp_path):
    page, (_, folder) = shelf, bay_service
    draw(SHELVES).save(tmp_path / "hylla.png")
    flags = [
        "--index",
        folder / "index",
        "--detector",
        folder / "index",
        tmp_path / "hylla.png",
        "--out",
        tmp_path / "out.csv",
    ]
    call("recognize", "predict", *flags, "--counts", tmp_path / "counts.csv")
    with page.expect_download() as download:
        page.tap("#download")
    ours, theirs = (
        [list(row.values())[1:] for row in read_csv(f)] for f in (download.value.path(), tmp_path / "counts.csv")
    )
    assert ours == theirs and page.locator("#counts tr").count() == 24
    expect(page.locator("#total-facings")).to_have_text("120")
    page.locator("#counts tr", has_text=f"{NAMES[3]} 7").tap()
    expect(page.locator(".box.lit")).to_have_count(5)

    choose(page, 50)
    expect(page.locator("#crop-name")).to_have_text(f"{NAMES[2]} 10")
    expect(page.locator("#crop-name")).to_be_in_viewport()
    (x, y), before = middle(page.locator(".box.chosen")), page.locator("#canvas").bounding_box()["width"]
    touch(page, ((x, y), (x + 40, y + 20)))
    touch(page, ((x - 10, y), (x - 90, y)), ((x + 10, y), (x + 90, y)))
    assert page.locator("#canvas").bounding_box()["width"] > 4 * before
    expect(page.locator(".box.chosen i")).to_be_visible()
    page.keyboard.type(barcode(5) + "\n")  # a scanner
    expect(page.locator("#found button")).to_have_text([re.compile(f"{NAMES[1]} 5")])
    assert changes(folder) == 0


def test_a_row_is_labelled_corrected_and_undone(shelf, bay_service):
    page, (_, folder) = shelf, bay_service
    choose(page, 101)
    assert page.locator("#alike input").count() == 4 and not page.locator("#alike :checked").count()
    page.tap("#tick-all")
    page.locator("#candidates button").first.dblclick()
    settled(page, "Saved 5 crops")
    assert changes(folder) == 1 and "#/photos/1/" in page.url

    page.tap("nav >> text=Labels")
    page.locator("#label-list a").first.tap()
    expect(page.locator("#alike input")).to_have_count(4)
    settled(page)
    page.tap("#skip")  # it keeps its label
    settled(page)
    choose(page, 100)
    page.keyboard.press("l")
    expect(page.locator("#alike :checked")).to_have_count(4)
    page.keyboard.press("n")
    settled(page, "Saved 5 crops: not in the catalog")
    expect(page.locator("#counts tr").last).to_contain_text("not in the catalog 5")
    address = page.url
    page.reload()
    settled(page)
    assert page.url == address and labels(folder) == ["not in the catalog"] * 5

    with page.context.expect_page() as opened:
        page.evaluate("window.open(location.href)")  # which copies the tab's storage, as duplicating it does
    settled(twin := opened.value)
    twin.click("#undo")
    settled(twin, "nothing to undo")
    twin.close()
    page.once("dialog", lambda dialog: dialog.accept())
    page.tap("#remove-photo")
    settled(page, "Removed hylla.png")
    assert not labels(folder)
    for expected in (5, 5, 0):
        page.tap("#undo")
        expect(page.locator("body")).to_have_attribute("aria-busy", "true")
        settled(page, "Undone")
        assert len(labels(folder)) == expected and page.locator("button.box").count() == 120


def test_a_box_is_saved_only_when_asked_and_never_doubles_a_pack(shelf, bay_service):
    page, (client, folder) = shelf, bay_service
    choose(page, 19)  # at the right edge
    page.tap("#adjust")
    x, y = middle(page.locator(".draft"))
    touch(page, ((x, y), (x, y - 0.5 * page.locator(".draft").bounding_box()["height"] - 12)))
    assert changes(folder) == 0
    page.tap("#save-box")
    settled(page, "Saved the box")
    assert client.get("/review/photos/1").json()["crops"][19]["box"][1] < 30
    page.tap("#add-box")
    page.tap("#cancel-box")
    doubled = client.post("/review/photos/1/boxes", json=dict(reviewer="me", box=[13, 46, 45, 78]))
    assert doubled.status_code == 409 and changes(folder) == 1


def test_messages_are_true(shelf, bay_service):
    page, (_, folder) = shelf, bay_service
    page.tap("nav >> text=Photos")
    page.set_input_files("#files", [file("again.png", draw(SHELVES)), file("torn.png", b"torn")])
    page.set_input_files("#files", file("två.png", draw([[1, 2]])))  # while those are on their way
    expect(page.locator("#upload-summary")).to_have_text("Added 1 photo, 1 already here, 1 failed", timeout=30_000)
    page.fill("#photo-search", "hyl")
    expect(page.locator("#photo-list a")).to_have_text([re.compile(r"hylla.png\d{4}-\d\d-\d\d")])
    page.locator("#photo-list a").tap()
    choose(page, 0)

    page.route("**/review/products*", lambda route: route.abort())
    page.fill("#search", "mjölk")
    expect(page.locator("#found")).to_contain_text("The search failed")
    page.route("**/review/photos/**", lambda route: route.abort())
    page.tap("#not-a-product")
    settled(page, "Saved 1 crop: not a product. The page cannot be brought up to date")
    assert labels(folder) == ["not a product"]
    page.goto("/#/photos/2")
    settled(page, "cannot be shown")
    expect(page.locator("#photo-screen")).to_be_hidden()


def test_an_audit_and_a_correction_made_there(page, bay_service, tmp_path):
    plan = write_csv(tmp_path / "plan.csv", [["shelf", "id", "facings"], *([1, f"p{i}", 2] for i in range(1, 5))])
    photo = draw([[1, 1, None, None, 100, 100, 4, 4]])
    page.tap("nav >> text=Audit")
    page.set_input_files("#plan", plan)
    page.set_input_files("#camera", file("shaken.png", photo.filter(ImageFilter.GaussianBlur(4))))
    expect(page.locator("#upload-list")).to_contain_text("Retake: it is blurred")
    page.set_input_files("#camera", file("bay.png", photo))
    expect(page.locator("#audit-totals")).to_contain_text("2 check 2 ok", timeout=30_000)
    page.locator(".finding", has_text=f"{NAMES[3]} 3").tap()
    choose(page, 2)
    page.tap("#tick-all")
    page.fill("#search", "p3")
    page.locator("#found button").first.tap()
    settled(page, "Saved 2 crops")
    page.tap("nav >> text=Audit")
    expect(page.locator("#audit-totals")).to_contain_text("1 missing 3 ok")
    assert labels(bay_service[1]) == ["p3", "p3"]
    with page.expect_download() as download:
        page.tap("#save-html")
    assert "What to fix" in download.value.path().read_text(encoding="utf-8")


@pytest.mark.parametrize("as_documented", [True, False])
def test_behind_nginx(browser, serve, tmp_path, as_documented):
    """With the configuration of the docs, under its path prefix; and with nginx's defaults, which hide the Host."""
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("install nginx")
    _, client = serve("--token", "secret")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (location,) = re.findall(r"(?s)location /shelves/ \{.*?\}", (ROOT / "docs/service.md").read_text(encoding="utf-8"))
    location = location if as_documented else "location /shelves/ { proxy_pass http://127.0.0.1:8000/; }"
    folders = " ".join(f"{name}_temp_path {tmp_path};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off; {folders} "
        f"server {{ listen 127.0.0.1:{port}; {location.replace('8000', str(client.base_url.port))} }} }}"
    )
    with subprocess.Popen([nginx, "-e", tmp_path / "errors", "-c", tmp_path / "nginx.conf"]) as proxy:
        try:
            while not (tmp_path / "pid").exists() and proxy.poll() is None:
                time.sleep(0.02)
            page = browser.new_page(http_credentials=dict(username="any", password="secret"))
            page.goto(f"http://shop.test:{port}/shelves/")
            settled(page)
            page.check("#are-crops")
            page.set_input_files("#files", file("a.png", draw([[1]])))
            page.click("#next")
            page.click("#not-a-product")
            settled(page, "Saved 1 crop")
            page.close()
            foreign = {"Origin": "http://other.test", "Host": f"shop.test:{port}", "Authorization": "Bearer secret"}
            assert httpx.post(f"http://127.0.0.1:{port}/shelves/review/undo", headers=foreign).status_code == 403
        finally:
            proxy.terminate()
