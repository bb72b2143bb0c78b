import shutil
import threading
from contextlib import ExitStack

import pytest
import tiny
from browsing import Tab, behind_proxy
from playwright.sync_api import expect, sync_playwright
from serving import Teacher, served

from diki.model import folds

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
CHROMIUM_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
FIREFOX_CAMERA = {"media.navigator.streams.fake": True, "media.navigator.permission.disabled": True}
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
def browser(pytestconfig):
    with sync_playwright() as playwright:
        if pytestconfig.getoption("firefox"):
            assert FIREFOX, "Firefox is not installed"
            options = {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_CAMERA}
            yield playwright.firefox.launch(executable_path=FIREFOX, **options)
        elif CHROMIUM:
            yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_CAMERA)
        else:
            pytest.skip("Chromium is not installed")


@pytest.fixture
def open_tab(browser, tmp_path, pytestconfig):
    """No tab may meet an error of script, or ask another host for anything."""
    tabs = []

    def opened(client, place="", **options):
        address = str(client.base_url)
        if pytestconfig.getoption("proxy"):
            address = closing.enter_context(behind_proxy(address, tmp_path))
            options["ignore_https_errors"] = True
        context = closing.enter_context(browser.new_context(**options))
        tabs.append(Tab(context, address, tmp_path))
        tabs[-1].page.goto(f"{address}/{place}")
        return tabs[-1]

    with ExitStack() as closing:
        yield opened
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture
def tab(teacher, client, open_tab):
    """On the teaching page, at the task `mine`."""
    tab = open_tab(client, "#task=mine")
    expect(tab(".accuracy")).to_be_visible()
    return tab
