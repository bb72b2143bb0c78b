"""A tab of Chromium, used as a person would: files are dropped from the disk."""

import tempfile
from pathlib import Path


class Tab:
    def __init__(self, context, address, folder):
        self.page, self._folder, self.faults = context.new_page(), folder, []
        own = (address, "data:", "blob:")
        self.page.on("pageerror", self.faults.append)
        self.page.on("request", lambda it: it.url.startswith(own) or self.faults.append(it.url))
        self.page.on("console", lambda it: "Security" in it.text and self.faults.append(it.text))

    def __call__(self, selector, text=None):
        return self.page.locator(selector, has_text=text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def show(self, view):
        self("#tabs a", view).click()
        self("#tabs [aria-current=page]", view).wait_for()

    def saved(self, images):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for number, image in enumerate(images):
            image.save(folder / f"{number}.png")
        return [folder / f"{number}.png" for number in range(len(images))]

    def drop(self, target, paths):
        box, browser = target.bounding_box(), self.page.context.new_cdp_session(self.page)
        drag = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": drag}
            browser.send("Input.dispatchDragEvent", event)

    def choose(self, button, paths):
        with self.page.expect_file_chooser() as dialog:
            button.click()
        dialog.value.set_files(paths)
