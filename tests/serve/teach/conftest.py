import shutil
import threading

import pytest
import tiny
from browsing import Tab
from playwright.sync_api import expect, sync_playwright
from serving import Teacher, served

from diki.model import folds

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
expect.set_options(timeout=30_000)


@pytest.fixture
def client(bank):
    """Of a server that teaches a bank whose tasks `warm` and `cold` came from `learn`."""
    with served(bank, teach=True) as client:
        yield client


@pytest.fixture
def teacher(client):
    """Of the task `mine`, to which eight pictures of each warm colour were uploaded."""
    return Teacher.of_new(client, "mine", tiny.pairs("warm", 8, seed=5))


@pytest.fixture
def held_training(monkeypatch):
    """Training begins, sets `begun`, and then waits for `go`."""
    train, go = folds.train, threading.Event()
    go.begun = threading.Event()

    def held(*arguments, progress, **options):
        go.begun.set()
        while not go.wait(0.02):
            progress("Training", 0, 1)
        train(*arguments, progress=progress, **options)

    monkeypatch.setattr(folds, "train", held)
    return go


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=FAKE_CAMERA)


@pytest.fixture
def open_tab(browser, tmp_path):
    """No tab may meet an error of script, or ask another host for anything."""
    tabs = []

    def opened(client, place="", **options):
        tabs.append(Tab(browser.new_context(**options), str(client.base_url), tmp_path))
        tabs[-1].page.goto(f"{client.base_url}/{place}")
        return tabs[-1]

    yield opened
    for tab in tabs:
        tab.page.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []
