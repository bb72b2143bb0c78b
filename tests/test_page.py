"""The server's page, in headless Chromium."""

import shutil

import pytest
import tiny
from playwright.sync_api import expect, sync_playwright
from serving import png, served

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)><b>red"
expect.set_options(timeout=30_000)


def upload(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_the_page_shows_labels_as_text_with_scores_and_maps(bank):
    files = [upload(f"{d}.png", png(tiny.images(d)[0])) for d in ("warm", "plants")]
    with served(bank, "sesame") as client, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        asked, labels = [], page.locator("#results .label")
        page.on("request", lambda request: asked.append(request.url))
        page.goto(str(client.base_url))
        page.fill("#token", "sesame")
        page.press("#token", "Tab")
        expect(page.locator("#task option")).to_have_count(3)

        page.set_input_files("#files", [*files, upload("bad.png", b"no")])
        expect(labels).to_have_text(["red", "unknown", "Unreadable"])
        expect(page.locator("#results .map").first).to_have_js_property("naturalWidth", 32)
        page.select_option("#task", "cold")
        expect(page.locator("#results .detail").first).to_contain_text("cold")

        page.fill("#labels", MARKUP)
        page.press("#labels", "Tab")
        expect(labels.first).to_have_text(MARKUP)
        assert page.locator("#results b").count() == 0
        assert all(url.startswith((str(client.base_url), "data:")) for url in asked)
