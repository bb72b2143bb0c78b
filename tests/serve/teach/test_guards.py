"""Who may teach, how much, and under what names."""

import re
from pathlib import Path

import pytest
import tiny
from serving import Teacher, png, served

from diki import DikiError
from diki.cli.serve import check_exposure
from diki.serve.teach import workspace

RED, *OTHERS = tiny.images("warm")
ODD = ["../../up", "a/b\\c", "<b>x", "CON", "100% #1?", "__proto__", "猫 🐈", "=1+1", "'; DROP--"]


def test_without_teach_the_routes_do_not_exist(bank):
    with served(bank) as client:
        assert client.get("/teach/tasks").status_code == 404
        assert client.post("/teach/tasks", json={"name": "x"}).status_code == 404
        assert client.get("/tasks", headers={"Host": "proxy.test"}).status_code == 200
    assert not (bank.path / "pictures").exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.test", "Origin": "http://other.test", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.other.test"},
    ],
)
def test_another_site_can_neither_change_nor_read_the_bank(client, headers):
    for path in ("/tasks", "/teach/tasks", "/teach/tasks/warm/file"):
        assert client.get(path, headers=headers).status_code == 403
    assert client.post("/predict", files={"images": png(RED)}, headers=headers).status_code == 403
    assert client.delete("/teach/tasks/warm", headers=headers).status_code == 403
    assert client.get("/teach/tasks/warm").status_code == 200


def test_its_own_page_may_ask_under_any_local_name_and_cannot_be_framed(client):
    for host in ("localhost:9", "[::1]:9", "127.0.0.1"):
        reply = client.get("/teach/tasks", headers={"Host": host, "Origin": f"http://{host}"})
        assert reply.status_code == 200
    assert client.get("/").headers["x-frame-options"] == "DENY"


def test_with_a_token_any_name_will_do_but_no_other_site(bank):
    with served(bank, "sesame", teach=True) as client:
        client.headers["Host"] = "bench-pc:8000"
        assert client.get("/").status_code == client.get("/static/dom.js").status_code == 200
        assert client.get("/teach/tasks/warm/file").status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        for origin, status in (("http://bench-pc:8000", 200), ("http://other.test", 403)):
            assert client.get("/teach/tasks", headers={"Origin": origin}).status_code == status


def test_teaching_beyond_loopback_needs_a_token():
    check_exposure("0.0.0.0", "sesame", teach=True)
    with pytest.raises(DikiError, match="DIKI_TOKEN"):
        check_exposure("0.0.0.0", None, teach=True)


def test_the_options_of_teaching_need_teach(cli, bank):
    run = cli("serve", bank.path, "--quota", "1")
    assert run.code == 2 and "Add --teach" in run.err
    assert "0 GB or more" in cli("serve", bank.path, "--teach", "--quota", "nan").err


def test_a_second_server_cannot_teach_the_same_bank(client, bank):
    with pytest.raises(DikiError, match="already teaching"), served(bank, teach=True):
        pass


def test_the_quota_counts_all_tasks_and_deleting_makes_room(bank):
    with served(bank, teach=True, quota_gb=2.5 * len(png(RED)) / 10**9) as client:
        warm, cold = Teacher(client, "warm"), Teacher(client, "cold")
        warm.add(OTHERS[:2])
        assert "--quota" in cold.add([RED], "red", 413)["detail"] and "red" not in cold.counts()
        warm.add(OTHERS[:2], "red")  # these take no more room
        warm.delete(warm.ids("red")[:1], "red")
        cold.add([RED], "red")
        assert client.get("/teach/tasks").json()["used"] == sum(
            file.stat().st_size for file in bank.path.glob("pictures/*/*.png")
        )


def test_a_task_holds_no_more_pictures_than_its_limit(teacher, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_PICTURES", sum(teacher.counts().values()) + 1)
    assert "at most" in teacher.add(OTHERS[:2], status=413)["detail"]
    teacher.add([RED])


def test_names_stay_text_and_never_become_paths(client, bank):
    before, teacher = set(bank.path.parent.rglob("*")), Teacher.of_new(client, "50% #1 猫")
    for name, image in zip(ODD, OTHERS, strict=False):
        files = {"images": (f"{name}.html", png(image))}
        teacher.call("POST", "/pictures", files=files, data={"label": name})
    assert teacher.counts() == dict.fromkeys(ODD, 1)
    assert teacher.get("/pictures", label="<b>x")[0]["image"] == "<b>x.html"
    made = {path.name for path in set(bank.path.parent.rglob("*")) - before}
    assert {
        name
        for name in made
        if not re.fullmatch(r"[0-9a-f]{16}|[0-9a-f-]{41}\.json|v\w{12}\..*", name)
    } - {".diki-lock", "log.json"} == {
        "pictures",
        "50% #1 猫",
        "50% #1 猫.safetensors",
        "catalogue.sqlite",
    }


@pytest.mark.parametrize("name", ["../up", "a/b", "..", " ", "nul", "x" * 201])
def test_a_task_name_that_is_no_safe_file_name_is_refused(client, bank, name):
    reply = client.post("/teach/tasks", json={"name": name})
    assert reply.status_code == 422 and "cannot name a task" in reply.json()["detail"]
    assert not (bank.path / "pictures").exists()


def test_a_wrong_label_or_id_changes_nothing(teacher):
    counts, known = teacher.counts(), teacher.ids("red")[0]
    for to in ("", "  ", "x" * 501):
        teacher.post("/pictures/move", 422, pictures=[{"id": known, "label": "red", "to": to}])
    assert teacher.move(["../bank.json"], "red", None)["skipped"] == 1
    teacher.get("/pictures/catalogue.sqlite", 404)
    assert teacher.counts() == counts


def test_every_route_is_on_the_docs_page_and_those_that_answer_are_in_the_manual(client):
    manual = (Path(__file__).parents[3] / "docs/serving.md").read_text("utf-8")
    page = client.get("/docs").text
    paths = client.get("/openapi.json").json()["paths"]
    assert {"/predict", "/teach/tasks/{task}/pictures"} <= paths.keys()
    for path, operations in paths.items():
        for method in map(str.upper, operations):
            assert path.startswith("/teach") or f"`{method} {path}`" in manual
            assert f"{method}</span> {path}<" in page
    assert "<script" not in page and "http" not in page
