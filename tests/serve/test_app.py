import io
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import httpx
import pytest
import tiny
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from serving import png, served

from diki import Bank
from diki.cli.serve import check_exposure
from diki.serve import limits

IMAGES = [png(image) for domain in tiny.DOMAINS for image in tiny.images(domain, 2)]


@pytest.fixture
def client(bank):
    with served(bank) as client:
        yield client


def post(client, images, route="/predict", **fields):
    files = [("images", (f"{n}.png", image)) for n, image in enumerate(images)]
    return client.post(route, files=files, data=fields)


def assert_answers(rows, expected):
    assert [(r["task"], r["label"], r["familiar"]) for r in rows] == [
        (found.task, found.label, found.familiar) for found in expected
    ]
    assert [r["score"] for r in rows] == pytest.approx([e.score for e in expected], abs=1e-3)


def test_predict_takes_a_miss_rate(client, bank):
    bank.learn(tiny.parts(), task="part", good="good", method="ridge")
    frames = [tiny.part(0), tiny.part(1, "dent")]
    rows = post(client, map(png, frames), task="part", max_miss=0.25).json()
    assert [row["accepted"] for row in rows] == [True, False]
    assert [tuple(row["region"]) for row in rows] == [it.region for it in bank.predict(frames)]


def test_predict_gives_the_librarys_answers(client, bank):
    assert_answers(post(client, IMAGES).json(), bank.predict(IMAGES))
    assert_answers(post(client, IMAGES, task="cold").json(), bank.predict(IMAGES, task="cold"))
    rows = post(client, IMAGES, label=["red", "zebra"]).json()
    assert_answers(rows, bank.predict(IMAGES, labels=["red", "zebra"]))
    assert " ".join(rows[0]) == "image task label score familiar top novelty region version"


def test_a_minimum_accuracy_adds_accepted_and_warns_in_a_header(client, bank):
    rows = post(client, IMAGES, min_accuracy=0.8).json()
    expected = [found.accepted for found in bank.predict(IMAGES, min_accuracy=0.8)]
    assert [row["accepted"] for row in rows] == expected and set(expected) == {True, False}
    (bank.path / "tasks/cold.safetensors").rename(bank.path / "tasks/冷.safetensors")
    reply = post(client, IMAGES, min_accuracy=0.999, task="冷")
    (warning,) = json.loads(reply.headers["diki-warnings"])
    assert "'冷' cannot promise" in warning and not any(row["accepted"] for row in reply.json())
    assert post(client, IMAGES, min_accuracy=90).status_code == 422


def test_tasks_health_and_openapi(client):
    assert [task["name"] for task in client.get("/tasks").json()] == ["cold", "warm"]
    assert client.get("/health").json() == {"status": "ok"}
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/predict", "/explain", "/tasks", "/health", "/metrics"}
    assert client.get("/docs").status_code == 200


@pytest.mark.parametrize("route", ["/predict", "/explain"])
def test_one_bad_image_does_not_fail_the_others(client, route):
    rows = post(client, [IMAGES[0], b"<p>", IMAGES[0][:200]], route).json()
    assert [row.get("label") for row in rows] == ["red", None, None]
    assert rows[1]["image"] == "1.png" and "not an image" in rows[1]["error"]


def test_a_path_is_never_read(client, data):
    path = str(next((data / "warm/test/red").iterdir()))
    assert client.post("/predict", data={"images": path}).status_code == 422
    assert "error" in post(client, [path.encode()]).json()[0]


@pytest.mark.parametrize(
    ("images", "fields", "message"),
    [
        (0, {}, "images"),
        (65, {}, "limit of 64"),
        (1, {"label": [str(n) for n in range(1001)]}, "1001 labels are over the limit of 1000"),
        (1, {"label": [str(n) for n in range(5000)]}, "limit of 64 images or 1000 labels"),
        (1001, {}, "limit of 64 images"),
        (1, {"label": "x" * 501}, "limit is 500"),
        (1, {"labels": "red"}, "`label`"),
        (1, {"task": "hot"}, "no task 'hot'"),
        (1, {"task": "warm", "label": "red"}, "not both"),
    ],
)
def test_a_wrong_request_gets_422(client, images, fields, message):
    response = post(client, IMAGES[:1] * images, **fields)
    assert response.status_code == 422 and message in response.json()["detail"]


def test_the_most_labels_leave_room_for_the_other_fields(client):
    labels = [f"kind {n}" for n in range(limits.MAX_LABELS)]
    (found,) = post(client, IMAGES[:1], label=labels, template="a {}", top=2).json()
    assert found["label"] in labels and len(found["top"]) == 2


def test_a_large_body_gets_413_whether_or_not_it_states_its_length(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 2000)
    request = client.build_request("POST", "/predict", files={"images": IMAGES[0]})
    assert client.send(request).status_code == 413
    kind = {"content-type": request.headers["content-type"]}
    assert client.post("/predict", content=iter([request.read()]), headers=kind).status_code == 413


def test_waiting_requests_share_a_batch_and_a_full_queue_gets_503(bank, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_REQUESTS", 8)
    predict, sizes, released = bank.iter_predict, [], threading.Event()

    def held(images, **hint):
        sizes.append(len(images))
        released.wait(30)
        return predict(images, **hint)

    monkeypatch.setattr(bank, "iter_predict", held)
    with served(bank) as client, ThreadPoolExecutor(9) as pool:
        pending = [pool.submit(post, client, IMAGES[:1]) for _ in range(9)]
        assert next(as_completed(pending)).result().status_code == 503
        assert client.get("/health").status_code == 200
        released.set()
        assert sorted(each.result().status_code for each in pending) == [200] * 8 + [503]
    assert sum(sizes) == 8 > len(sizes)


def test_metrics_count_the_answers_behind_the_token(bank):
    images = tiny.images("cold", 2) + tiny.images("plants", 1)
    found = bank.predict(images, task="cold")
    with served(bank, token="secret") as client:
        assert client.get("/metrics").status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        post(client, [*map(png, images)], task="cold")
        post(client, [png(images[-1])], label=["a private word", "zebra"])
        client.post("/predict", files={"images": b"no image"})
        text = client.get("/metrics").text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    values = {(each.name, *sorted(each.labels.values())): each.value for each in samples}
    unusual = sum(each.novelty > 1 for each in found)
    assert values["diki_images_total", "cold"] == 8 and unusual >= 2
    assert values["diki_labels_total", "blue", "cold"] == sum(it.familiar for it in found[:2])
    assert values["diki_unusual_images_total", "cold"] == unusual
    assert values["diki_unusual_share", "cold"] == unusual / 8
    assert values["diki_expected_unusual_share", "cold"] == 0.05
    assert values["diki_unreadable_images_total",] == 1
    assert "private" not in text and "zebra" not in text


def test_sixteen_clients_get_the_serial_answers(client, bank):
    jobs = [([image], {"task": "cold"} if n % 3 else {}) for n, image in enumerate(IMAGES * 2)]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda job: post(client, job[0], **job[1]), jobs))
    for (images, hint), response in zip(jobs, responses, strict=True):
        assert_answers(response.json(), bank.predict(images, **hint))


def test_changes_to_the_bank_take_effect_without_a_failed_request(client, bank):
    writer, done, codes = Bank.open(bank.path, **tiny.FP32), threading.Event(), set()

    def keep_asking():
        while not done.is_set():
            codes.add(post(client, IMAGES[:1]).status_code)

    def label():
        return post(client, IMAGES[-1:]).json()[0]["label"]

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            writer.learn(tiny.pairs("plants"), task="p", method="ridge")
            assert label() == "moss"
            loud = [(image, name.upper()) for image, name in tiny.pairs("plants")]
            writer.learn(loud, task="p", method="ridge", replace=True)
            assert label() == "MOSS"
            writer.remove("p")
            assert label() != "MOSS"
        finally:
            done.set()
    assert asking.exception() is None and codes == {200}


def test_a_token_guards_all_but_the_page_and_health(bank):
    with served(bank, "sesame") as client:
        assert [client.get(path).status_code for path in ("/", "/health")] == [200, 200]
        assert client.get("/tasks").status_code == 401
        client.headers["Authorization"] = "Bearer barley"
        assert post(client, IMAGES[:1]).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert post(client, IMAGES[:1]).status_code == 200


def test_listening_beyond_loopback_without_a_token_warns(caplog):
    for address, token in (("127.0.0.1", None), ("::1", None), ("0.0.0.0", "x"), ("0.0.0.0", None)):
        check_exposure(address, token, teach=False)
    assert len(caplog.records) == 1 and "DIKI_TOKEN" in caplog.text


@pytest.mark.slow
def test_the_command_serves_on_loopback(bank):
    command = [sys.executable, "-m", "diki", "serve", bank.path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Serving" in line).split()[-1]
            assert address.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                assert post(client, IMAGES[:1]).json()[0]["label"] == "red"
        finally:
            server.terminate()


def test_explain_lists_as_many_labels_as_asked(client):
    (row,) = post(client, IMAGES[:1], "/explain", label=list("abcdefg"), top=7).json()
    assert len(row["top"]) == 7


def test_a_form_that_is_cut_off_is_refused(client):
    files = [("images", image) for image in IMAGES[:2]]
    request = client.build_request("POST", "/predict", files=files)
    body, kind = request.read(), {"content-type": request.headers["content-type"]}
    for cut in (body[:-500], iter([body[:-500]]), body[:-6]):
        reply = client.post("/predict", content=cut, headers=kind)
        assert reply.status_code == 422 and "cut off" in reply.json()["detail"]
    pieces = (body[at : at + 7] for at in range(0, len(body), 7))
    assert len(client.post("/predict", content=pieces, headers=kind).json()) == 2


def stalled_upload(url):
    connection = socket.create_connection((url.host, url.port), timeout=60)
    head = "POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n"
    connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n--b".encode())
    return connection


def test_stalled_uploads_lock_no_one_out(client):
    with ExitStack() as stack:
        for _ in range(limits.MAX_WAITING_REQUESTS + 1):
            stack.enter_context(stalled_upload(client.base_url))
        assert post(client, IMAGES[:1]).status_code == 200


def test_a_stalled_upload_is_dropped(client, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    with stalled_upload(client.base_url) as connection, connection.makefile("rb") as reply:
        assert reply.read().startswith(b"HTTP/1.1 408")


def test_the_server_has_a_lower_limit_of_pixels_that_spares_large_jpegs(client):
    Image.new("L", (8000, 8000)).save(jpeg := io.BytesIO(), "JPEG")
    large, photo = post(client, [png(Image.new("1", (8000, 8000))), jpeg.getvalue()]).json()
    assert "limit of 51,000,000" in large["error"] and "label" in photo


def test_a_doubt_of_the_question_comes_in_the_header(client):
    reply = post(client, IMAGES[:2], label=["C", "C++"])
    (warning,) = json.loads(reply.headers["diki-warnings"])
    assert "the same text" in warning
