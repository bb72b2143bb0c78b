"""A real server on loopback, in a thread, and a teacher who calls its routes."""

import io
import socket
import threading
import time
from contextlib import contextmanager, nullcontext
from urllib.parse import quote

import httpx
import uvicorn

from diki.serve.app import create_app
from diki.serve.teach.workspace import Workspace


@contextmanager
def served(bank, token=None, *, teach=False, port=0, **options):
    """A client of the server."""
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        Workspace(bank, **options).running() if teach else nullcontext() as workspace,
    ):
        app = create_app(bank, token, workspace)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                client.workspace = workspace
                yield client
        finally:
            server.should_exit = True
            thread.join()


def png(image):
    image.save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def eventually(check):
    """What `check` gives, once that is true."""
    deadline = time.monotonic() + 120
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Teacher:
    """One task's routes. A call gives the reply's JSON, and fails unless it has that `status`."""

    def __init__(self, client, task):
        self.client, self.route = client, f"/teach/tasks/{quote(task, safe='')}"

    @classmethod
    def of_new(cls, client, task, pairs=()):
        assert client.post("/teach/tasks", json={"name": task}).status_code == 201
        teacher = cls(client, task)
        for label in dict.fromkeys(label for _, label in pairs):
            teacher.add([image for image, its in pairs if its == label], label)
        return teacher

    def call(self, method, rest="", status=None, **options):
        reply = self.client.request(method, self.route + rest, **options)
        assert reply.status_code == status if status else reply.is_success, reply.text
        return reply.json() if reply.headers.get("content-type") == "application/json" else reply

    def get(self, rest="", status=None, **params):
        return self.call("GET", rest, status, params=params)

    def post(self, rest, status=None, **fields):
        return self.call("POST", rest, status, json=fields)

    def add(self, images, label=None, status=None, wait=True, **fields):
        files = [("images", (f"{n}.png", png(image))) for n, image in enumerate(images)]
        data = fields | ({"label": label} if label else {})
        return self.call("POST", "/pictures", status, files=files, data=data, params={"wait": wait})

    def ids(self, label=None):
        return [each["id"] for each in self.get("/pictures", **({"label": label} if label else {}))]

    def move(self, ids, label, to):
        return self.post(
            "/pictures/move", pictures=[{"id": i, "label": label, "to": to} for i in ids]
        )

    def delete(self, ids, label):
        return self.post("/pictures/delete", pictures=[{"id": i, "label": label} for i in ids])

    def undo(self, done, status=None, along=()):
        params = {"along": [each["step"] for each in along]}
        return self.call("POST", f"/steps/{done['step']}/undo", status, params=params)

    def answer(self, image, **params):
        return self.call("POST", "/answers", files={"images": png(image)}, params=params)[0]

    def counts(self):
        return {each["name"]: each["pictures"] for each in self.get()["classes"]}

    def settled(self):
        eventually(lambda: not self.get()["waiting"])
        return self

    def trained(self):
        eventually(lambda: self.get()["training"]["state"] not in ("running", "cancelling"))
        return self.get()["training"]
