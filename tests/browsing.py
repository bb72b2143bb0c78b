"""A browser's tab, used as a person would: files are dropped from the disk."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from serving import eventually

_FIELD = """() => Object.assign(
  document.body.appendChild(document.createElement("input")), { type: "file", multiple: true })"""
_CHOOSE = """(input, [files, names]) => {
  files.forEach((it, at) => Object.defineProperty(it, "webkitRelativePath", { value: names[at] }));
  Object.defineProperty(input, "files", { value: files }).dispatchEvent(new Event("change"));
}"""
_CLICK_AGAIN = """({ x, y, width, height }) => document
  .elementFromPoint(x + width / 2, y + height / 2)
  .dispatchEvent(new MouseEvent("click", { detail: 2, bubbles: true, cancelable: true }))"""
_DROP = """(target, files) => {
  const dataTransfer = new DataTransfer();
  for (const file of files) dataTransfer.items.add(file);
  for (const type of ["dragover", "drop"]) {
    target.dispatchEvent(new DragEvent(type, { dataTransfer, bubbles: true, cancelable: true }));
  }
}"""
_HOLD = """([pattern, after]) => {
  const [real, released] = [fetch, new Promise((done) => (window.release = done))];
  window.fetch = async (route, options) => {
    if (new RegExp(pattern).test(route) && after-- <= 0) await released;
    return real(route, options);
  };
}"""
_REFUSE = """([pattern, status]) => {
  const real = fetch;
  window.release = () => void (window.fetch = real);
  window.fetch = async (route, options) =>
    new RegExp(pattern).test(route) ? new Response("", { status }) : real(route, options);
}"""
_NGINX = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
    client_max_body_size 64m;
    location /diki/ {{ proxy_pass {server}/; proxy_set_header Host $http_host; }}
  }}
}}"""


@contextmanager
def behind_proxy(server, folder):
    """The address under which nginx serves that one, with TLS and below a path."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    key = "-newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run(
        ["openssl", "req", "-x509", *key.split()], cwd=folder, capture_output=True, check=True
    )
    (folder / "nginx.conf").write_text(_NGINX.format(port=port, server=server))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "errors"]) as nginx:
        try:
            eventually((folder / "nginx.pid").exists)
            yield f"https://127.0.0.1:{port}/diki"
        finally:
            nginx.terminate()


class Tab:
    def __init__(self, context, address, folder):
        self.page, self._folder, self.faults = context.new_page(), folder, []
        # Its driver can send no drop, folder or double click, so scripts in the page stand in.
        self.is_firefox = context.browser.browser_type.name == "firefox"
        own = (address, "data:", "blob:")
        self.page.on("pageerror", lambda it: self.faults.append(it))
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
        if self.is_firefox:
            target.evaluate(_DROP, self._files(paths))
            return
        box, browser = target.bounding_box(), self.page.context.new_cdp_session(self.page)
        drag = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": drag}
            browser.send("Input.dispatchDragEvent", event)

    def drop_folder(self, folder):
        """Give Classes a folder of classes."""
        if self.is_firefox:
            self.choose(self.button("Choose a folder"), folder)
        else:
            self.drop(self(".dropzone"), [folder])

    def hold(self, pattern, after=0):
        """Keep back the requests to a route, until the function that this gives is called."""
        self.page.evaluate(_HOLD, [pattern, after])
        return lambda: self.page.evaluate("release()")

    def answer_with(self, pattern, status):
        """Refuse the requests to a route, until the function that this gives is called."""
        self.page.evaluate(_REFUSE, [pattern, status])
        return lambda: self.page.evaluate("release()")

    def framed(self):
        return self(".tile.active").get_attribute("id").removeprefix("tile-")

    def tiles(self, which=""):
        found = self(f".tile{which}").evaluate_all("all => all.map(it => it.id)")
        return [each.removeprefix("tile-") for each in found]

    def choose(self, button, paths):
        with self.page.expect_file_chooser() as dialog:
            button.click()
        if self.is_firefox and isinstance(paths, Path):
            files = [file for file in sorted(paths.rglob("*")) if file.is_file()]
            names = [file.relative_to(paths.parent).as_posix() for file in files]
            dialog.value.element.evaluate(_CHOOSE, [self._files(files), names])
        else:
            dialog.value.set_files(paths)

    def double_click(self, target):
        if self.is_firefox:
            box = target.bounding_box()
            target.click()
            self.page.evaluate(_CLICK_AGAIN, box)
        else:
            target.dblclick()

    def _files(self, paths):
        field = self.page.evaluate_handle(_FIELD)
        field.set_input_files(paths)
        return field.evaluate_handle("it => (it.remove(), [...it.files])")
