"""An undo restores what was there, or says that it cannot."""

import random

import pytest
import tiny
from serving import Teacher, png

COLD = tiny.images("cold", 2)
EVEN = dict.fromkeys(tiny.DOMAINS["warm"], 8)


def places(teacher):
    """The ids in each class, and under None those in the inbox."""
    contents = teacher.client.workspace.task("mine").contents()
    return {name: set(contents.at(name)) for name in (None, *contents.counts)}


def test_a_rename_is_not_undone_before_the_merge_and_the_deletion_that_followed(teacher):
    before = places(teacher)
    renamed = teacher.post("/classes/rename", name="red", to="ruby")
    merged = teacher.post("/classes/rename", name="ruby", to="pink", merge=True)
    deleted = teacher.post("/classes/delete", name="pink")
    later = teacher.undo(renamed, 409)["later"]
    assert [each["step"] for each in later] == [merged["step"], deleted["step"]]
    teacher.undo(renamed, 409, along=[merged])
    assert teacher.counts() == {"orange": 8}
    teacher.undo(renamed, along=later)
    assert places(teacher) == before


def test_steps_that_have_nothing_in_common_are_undone_in_any_order(teacher):
    first, second = teacher.add(COLD[:2], "ice"), teacher.add(COLD[2:], "ice")
    teacher.post("/classes/rename", name="red", to="ruby")
    teacher.undo(first)
    assert teacher.counts()["ice"] == len(COLD) - 2
    teacher.undo(second)
    assert teacher.counts() == {"orange": 8, "pink": 8, "ruby": 8}


def test_an_undone_upload_comes_back_to_its_class_under_the_name_that_it_has_again(teacher):
    away = teacher.post("/classes/rename", name="red", to="ruby")
    taken = teacher.post("/classes/rename", name="pink", to="red")
    gone = teacher.undo(teacher.add(COLD[:2], "red"))
    teacher.undo(taken)
    teacher.undo(away)
    teacher.undo(gone)
    assert teacher.counts() == EVEN | {"pink": 10}


def test_an_undo_says_how_much_of_it_was_left_by_a_change_from_outside(teacher, bank):
    part, whole = teacher.add(COLD[:2], "red"), teacher.add(COLD[2:3], "red")
    bank.update("mine", [(image, "pink") for image in COLD[1:3]])
    assert teacher.undo(whole)["text"].startswith("Nothing was left to undo")
    assert teacher.undo(part)["text"].startswith("Undone in part")
    assert teacher.counts() == EVEN | {"pink": 10}


def test_the_rest_of_an_undone_upload_is_refused(teacher):
    teacher.undo(first := teacher.add(COLD[:2], "ice"))
    assert "undone" in teacher.add(COLD[2:], "ice", 409, step=first["step"])["detail"]
    assert teacher.counts() == EVEN


def test_the_rest_of_an_upload_that_was_renamed_midway_is_undone_too(teacher):
    first = teacher.add(COLD[:2], "ice")
    renamed = teacher.post("/classes/rename", name="ice", to="snow")
    rest = teacher.add(COLD[2:], "ice", step=first["step"])
    teacher.undo(first, along=[renamed, rest])
    assert teacher.counts() == EVEN and teacher.ids() == []


def test_a_step_of_a_deleted_task_is_none_of_the_task_that_takes_its_name(client):
    old = Teacher.of_new(client, "twice").add(COLD[:1], "ice")
    Teacher(client, "twice").call("DELETE")
    teacher = Teacher.of_new(client, "twice", [(COLD[1], "snow")])
    teacher.undo(old, 404)
    assert teacher.counts() == {"snow": 1}


NAMES = "red", "pink", "orange", "ice"


def some_action(draw, seen, unused):
    """Draw an action. Give its request, and a function that applies it to a dict of places."""
    at = draw.choice([name for name in seen if seen[name]] or [None])
    ids = set(draw.sample(sorted(seen[at]), min(len(seen[at]), 2)))
    old, to = draw.choice([*seen][1:] or NAMES), draw.choice(NAMES)
    goal, listed = draw.choice([to, to, None]), [{"id": each, "label": at} for each in ids]

    def move(found, reply):
        found[at] -= ids
        found.setdefault(goal, set()).update(ids)

    def rename(found, reply):
        pictures = found.pop(old)
        found[to] = found.get(to, set()) | pictures

    def upload(found, reply):
        found.setdefault(goal, set()).add(reply["pictures"][0]["id"])

    form = {"files": {"images": png(unused.pop())}, "data": {"label": goal or ""}}
    moves = [each | {"to": goal} for each in listed]
    return draw.choice(
        [
            ("/pictures/move", {"json": {"pictures": moves}}, move),
            ("/pictures", form, upload),
            ("/classes/rename", {"json": {"name": old, "to": to, "merge": True}}, rename),
            ("/classes/delete", {"json": {"name": old}}, lambda found, _: found.pop(old)),
            ("/classes", {"json": {"name": to}}, lambda found, _: found.setdefault(to, set())),
            (
                "/pictures/delete",
                {"json": {"pictures": listed}},
                lambda found, _: found[at].difference_update(ids),
            ),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_after_random_actions_and_undos_it_is_as_if_the_undone_had_never_been(client, bank, seed):
    teacher = Teacher.of_new(client, "mine", tiny.pairs("warm", 2))
    draw, start, unused = random.Random(seed), places(teacher), tiny.images("cold", 8)
    standing = {}  # by step: the reply, and what it did

    def replayed():
        found = {name: set(ids) for name, ids in start.items()}
        for reply, apply in standing.values():
            apply(found, reply)
        return found

    def undo_one():
        done, _ = draw.choice([*standing.values()])
        reply = client.post(f"{teacher.route}/steps/{done['step']}/undo?wait=false")
        later = reply.json().get("later", [])
        if later:
            assert reply.status_code == 409 and places(teacher) == replayed()
        said = teacher.undo(done, along=later) if later else reply.json()
        assert said["text"].startswith("Undone: ")
        for each in (done, *later):
            del standing[each["step"]]

    for _ in range(22):
        if standing and draw.random() < 0.3:
            undo_one()
        else:
            rest, body, apply = some_action(draw, places(teacher), unused)
            params = {"new": True, "wait": draw.random() < 0.3}
            reply = client.post(teacher.route + rest, params=params, **body)
            assert reply.status_code in (200, 404, 409)
            if reply.json().get("step"):
                standing[reply.json()["step"]] = reply.json(), apply
        assert places(teacher) == replayed()
    while standing:
        undo_one()
        assert places(teacher) == replayed()
    teacher.settled()
    (stored,) = (task for task in bank.tasks() if task.name == "mine")
    assert (stored.images, set(stored.classes)) == (6, start.keys() - {None})
