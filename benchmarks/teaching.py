"""How fast the teaching page is, through the real command and headless Chromium.

    python benchmarks/teaching.py DATA WORK [CHECK...]

`correction` teaches the real backbone 500 pictures of DATA/hard/plankton and corrects wrong answers
to others. `many` uses 5,000 drawn pictures on a tiny backbone with features of the real width.
`screenshot` draws the README's picture. Figures go to results/teaching.json.
"""

import argparse
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import httpx
from buttons import GRADES, buttons
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from recording import record
from scale import Mosaics

from diki import Bank
from diki.backbone.hardware import Hardware

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import tiny  # noqa: E402
from serving import Teacher  # noqa: E402

EXAMPLES, CORRECTIONS, MANY = 500, 20, 5000
WINDOW = {"width": 1280, "height": 800}
UNTIL = """async (selector) => {
  while (!document.querySelector(selector)) await new Promise((done) => setTimeout(done, 10));
}"""  # Playwright's own waiting looks only twice a second
SCROLL = """async (grid) => {
  const frames = [];
  for (let last = await new Promise(requestAnimationFrame); frames.length < 600;) {
    grid.scrollTop += 40;
    const now = await new Promise(requestAnimationFrame);
    frames.push(now - last);
    last = now;
  }
  return frames;
}"""


@contextmanager
def teaching(bank, *options):
    """A client of the server, and a page."""
    command = [sys.executable, "-m", "diki", "serve", bank, "--teach", "--port", "0", *options]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            address = next(line for line in server.stderr if "Serving" in line).split()[-1]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            with httpx.Client(base_url=address, timeout=600, trust_env=False) as client:
                yield client, browser.new_page(base_url=address, viewport=WINDOW)
        finally:
            server.terminate()


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def correction(data, work):
    """From sending a correction until `/predict` has answered for that picture and a new one.

    On the page, from the key that corrects until the card shows the new answer.
    """
    files = sorted((data / "hard/plankton").glob("*/*/*"))
    random.Random(0).shuffle(files)
    bank = Bank.create(work / "plankton")
    bank.learn([(file, file.parent.name) for file in files[:EXAMPLES]], task="t", method="ridge")
    by_page, changed, unseen = [], [], files[-CORRECTIONS:]
    with teaching(bank.path) as (client, page):
        teacher = Teacher(client, "t")

        def answer(file):
            return client.post("/predict", files={"images": file.read_bytes()}).json()[0]["label"]

        def correct(file):
            form = {"files": {"images": file.read_bytes()}, "data": {"label": file.parent.name}}
            teacher.call("POST", "/pictures", **form)
            changed.append(answer(file) == file.parent.name)
            answer(unseen.pop())

        def click():
            page.keyboard.press("Enter")
            page.evaluate(UNTIL, ".correction [aria-pressed=true]")

        teacher.get("/assessment")  # as an open page has done
        wrong = (file for file in files[EXAMPLES:-CORRECTIONS] if answer(file) != file.parent.name)
        by_route = [timed(correct, next(wrong)) for _ in range(CORRECTIONS)]
        page.goto("/#task=t&view=try")
        for file in (next(wrong) for _ in range(CORRECTIONS)):
            with page.expect_file_chooser() as dialog:
                page.get_by_text("Add photos").click()
            dialog.value.set_files(file)
            page.locator(".map").wait_for()
            page.get_by_text("Other…").click()
            page.get_by_role("combobox", name="Class").fill(file.parent.name)
            by_page.append(timed(click))
            changed.append(
                file.parent.name in page.locator(".answer .stack > *").first.inner_text()
            )
            page.locator(".map").wait_for()
            page.get_by_text("Clear").click()
    return {
        "route_seconds": {"median": median(by_route), "most": max(by_route)},
        "page_seconds": {"median": median(by_page), "most": max(by_page)},
        "corrections": len(changed),
        "answers_changed": sum(changed),
    }


def many(data, work):
    """Half of the pictures are labelled, and half in the inbox."""
    mosaics, model = Mosaics(MANY, classes=10), tiny.save_siglip(work / "model", width=768)
    pairs = [(Image.fromarray(pixels).resize((256, 256)), label) for pixels, label in mosaics]
    tiny.write_folders(work / "labelled", pairs[: MANY // 2])
    tiny.write_folders(work / "unlabelled", pairs[MANY // 2 :])
    with teaching(work / "many", "--backbone", model) as (client, page):
        teacher = Teacher.of_new(client, "t")

        def upload(view, button, folder, total):
            page.goto(f"/#task=t&view={view}")
            with page.expect_file_chooser() as dialog:
                page.get_by_role("button", name=button, exact=True).click()
            dialog.value.set_files(folder)
            while sum(teacher.counts().values()) + teacher.get()["inbox"] < total:
                page.wait_for_timeout(1000)
            teacher.settled()

        def open_inbox():
            page.reload()
            page.evaluate(UNTIL, ".tile img")

        def label():
            first = page.locator(".tile").first.get_attribute("id")
            page.keyboard.press("Enter")
            expect(page.locator(f"#{first}")).to_have_count(0)

        seconds = timed(upload, "classes", "Choose a folder", work / "labelled", MANY // 2)
        seconds += timed(upload, "inbox", "Folder", work / "unlabelled", MANY)
        page.wait_for_timeout(5000)
        opening = timed(open_inbox)
        frames = page.locator(".grid").evaluate(SCROLL)
        page.locator(".grid").press("Home")
        return {
            "upload_and_learn_seconds": seconds,
            "open_inbox_seconds": opening,
            "frame_ms": {"median": median(frames), "95th": quantiles(frames, n=20)[-1]},
            "key_to_next_picture_seconds": median(timed(label) for _ in range(15)),
        }


def screenshot(data, work):
    with teaching(work / "buttons") as (client, page):
        pile = buttons(14, seed=1, kinds=GRADES)
        pile += buttons(5, seed=2, kinds=["nut"])
        taught = buttons(12, seed=0, kinds=GRADES)
        teacher = Teacher.of_new(client, "buttons", taught)
        for first in range(0, len(pile), 25):
            teacher.add([image for image, _ in pile[first : first + 25]])
        page.goto("/#task=buttons&view=inbox")
        page.locator(".grid:focus").wait_for()
        for key in ("ArrowDown", "ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight"):
            page.keyboard.press(key)
        page.wait_for_timeout(2000)
        page.screenshot(path=work / "screenshot.png")
    Image.open(work / "screenshot.png").save(ROOT / "docs/teaching.webp", quality=88)


def main():
    checks = {check.__name__: check for check in (correction, many, screenshot)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", default=["correction", "many"])
    given = parser.parse_args()
    for name in given.checks:
        shutil.rmtree(work := given.work / name, ignore_errors=True)
        if figures := checks[name](given.data, work):
            record("teaching", name, figures, Hardware.choose())


if __name__ == "__main__":
    main()
