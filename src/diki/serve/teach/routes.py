"""The routes of `--teach`. They read requests, and leave the work to `diki.serve.teach`."""

import tempfile
import threading
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Form, Query, Request, Response
from fastapi import Path as InPath
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.background import BackgroundTask

from diki.serve.limits import MAX_PIXELS, FormRoute, Images, check_image_count
from diki.serve.teach.editor import Done, Meaning
from diki.serve.teach.folders import FolderReading, read_paths
from diki.serve.teach.uploads import entries_of
from diki.serve.teach.views import Json
from diki.serve.teach.workspace import OpenTask, Workspace

router = APIRouter(prefix="/teach", route_class=FormRoute)
_exporting = threading.Lock()  # torch traces one model at a time
_BYTES = "application/octet-stream"


async def _workspace(request: Request) -> Workspace:
    workspace: Workspace = request.app.state.workspace
    return workspace


Space = Annotated[Workspace, Depends(_workspace)]


TaskName = Annotated[str, InPath(description="The task's name.")]


def _task(space: Space, task: TaskName) -> Iterator[OpenTask]:
    with space.using(task) as found:
        yield found


Task = Annotated[OpenTask, Depends(_task)]
Wait = Annotated[
    bool,
    Query(
        description="Answer once it is learned, as by default. If false, once it is on the disk."
    ),
]
ForGood = Annotated[
    bool, Query(description="Go on even if the pictures are too large to hold for undo.")
]
ClassName = Annotated[str, Body(embed=True, description="The class's name.")]


def _meaning(
    new: Annotated[
        bool, Query(description="A class's former name makes a new class, and does not lead to it.")
    ] = False,
    existing: Annotated[bool, Query(description="Refuse a label that would make a class.")] = False,
) -> Meaning:
    return "existing" if existing else "new" if new else "either"


Meant = Annotated[Meaning, Depends(_meaning)]


class Seen(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: str
    label: str | None = Field(description="The class that it was seen in, or null for the inbox.")


class Moved(Seen):
    to: str | None = Field(description="A class, which may be new, or null for the inbox.")


@router.get("/tasks")
def list_tasks(space: Space) -> Json:
    """The names of the `tasks`, with the bytes of uploads `used` and their `quota`."""
    return {"tasks": space.names(), "used": space.used(), "quota": space.quota}


@router.post("/tasks", status_code=201)
def create_task(
    space: Space, name: Annotated[str, Body(embed=True, description="The task's name.")]
) -> Json:
    """Make an empty task, and give its state. It gets a file with its first labelled picture."""
    return space.create(name).state()


@router.get("/tasks/{task}")
def task_state(task: Task) -> Json:
    """Its `classes` with their counts and number `key`, its `good` class, how many pictures are in
    the `inbox` and `waiting` to be learned, its `training`, and the `steps` that can be undone.
    Every action gives its `step` and a `text`. `version` changes with any edit, and `learned` with
    the task's file.
    """
    return task.state()


@router.delete("/tasks/{task}", status_code=204, response_class=Response)
def delete_task(space: Space, task: TaskName) -> None:
    """Delete the task and its uploaded pictures. This cannot be undone."""
    space.delete(task)


@router.get("/tasks/{task}/assessment")
def assess_task(task: Task) -> Json:
    """Its `accuracy` and `accuracy_interval`, each class's `recall`, what it has `confused`, and
    `advice` on what would help most. With a branch it has `frozen_accuracy`, and without one
    `training_gain`: much, little or nothing.
    """
    return task.views.assessment(may_train=task.training.is_worth_offering)


@router.post("/tasks/{task}/classes")
def add_class(task: Task, name: ClassName) -> Done:
    """Add a class that has no pictures yet."""
    return task.editor.add_class(name)


@router.post("/tasks/{task}/classes/rename")
def rename_class(
    task: Task,
    name: ClassName,
    to: Annotated[str, Body(description="Its new name.")],
    merge: Annotated[bool, Body(description="Allow the name of another class.")] = False,
) -> Done:
    """Rename a class, or merge it into another."""
    return task.editor.rename(name, to, merge=merge)


@router.post("/tasks/{task}/classes/delete")
def delete_class(
    space: Space, task: Task, name: ClassName, wait: Wait = True, for_good: ForGood = False
) -> Done:
    """Delete a class with its pictures."""
    done = task.editor.delete_class(name, for_good=for_good)
    space.learn(task, (), wait=wait)
    return done


@router.post("/tasks/{task}/classes/good")
def mark_good_class(
    space: Space,
    task: Task,
    name: Annotated[str | None, Body(embed=True, description="A class, or null for none.")] = None,
    wait: Wait = True,
) -> Done:
    """Mark the class that pictures are searched for defects against."""
    done = task.editor.mark_good(name)
    space.learn(task, (), wait=wait)
    return done


@router.post("/tasks/{task}/folders")
def read_folders(
    task: Task,
    paths: Annotated[list[str], Body(embed=True, description="Names such as cat/day 1/a.jpg.")],
) -> list[FolderReading]:
    """Which class `diki learn` would give each file. It reads the names alone, and changes nothing.
    Without one clear reading, each that is possible comes with its `doubts`.
    """
    return read_paths(paths, task.contents().classes)


@router.get("/tasks/{task}/pictures")
def list_pictures(
    task: Task,
    label: Annotated[str | None, Query(description="A class. Without it, the inbox.")] = None,
) -> list[Json]:
    """The `id` of each picture and its file's name as `image`, the latest first."""
    return task.views.pictures(label)


@router.post("/tasks/{task}/pictures")
def add_pictures(
    space: Space,
    task: Task,
    images: Images,
    meaning: Meant,
    label: Annotated[str | None, Form(description="Their class. Without it, the inbox.")] = None,
    step: Annotated[int | None, Form(description="An earlier upload to undo these with.")] = None,
    wait: Wait = True,
) -> Json:
    """Keep these pictures, and learn them if they have a class. One that the task already has
    takes that class. Each of `pictures` gets its `id` and whether it was `known`, or an `error`.
    """
    check_image_count(len(images))
    contents = task.contents.teachable()
    files = [(image.filename or "", image.file.read()) for image in images]
    preprocessing, found = entries_of(files, contents.preprocessing, MAX_PIXELS)
    entries, pictures = [], list[Json]()
    for image, entry in zip(images, found, strict=True):
        if isinstance(entry, str):
            pictures.append({"image": image.filename, "error": entry})
        else:
            entries.append(entry)
            known = entry.picture.id in contents.places
            pictures.append({"image": image.filename, "id": entry.picture.id, "known": known})
    done = space.add(task, entries, preprocessing, label or None, step, meaning)
    space.learn(task, [entry.picture.id for entry in entries], wait=wait)
    return asdict(done) | {"pictures": pictures}


@router.get("/tasks/{task}/pictures/{id}", response_class=Response)
def show_picture(
    task: Task,
    id: Annotated[str, InPath(description="The picture's id.")],
    large: Annotated[bool, Query(description="Up to 1,280 pixels, and not 256.")] = False,
) -> Response:
    """The picture as a JPEG."""
    return Response(task.views.picture(id, large=large), media_type="image/jpeg")


@router.post("/tasks/{task}/pictures/move")
def move_pictures(
    space: Space,
    task: Task,
    pictures: Annotated[
        list[Moved],
        Body(
            embed=True, description="Each has an `id`, its `label` now, and the label to go `to`."
        ),
    ],
    meaning: Meant,
    wait: Wait = True,
) -> Done:
    """Label or relabel pictures. A label of null is the inbox. One that no longer has the `label`
    that was sent is `skipped`.
    """
    done = task.editor.move([(each.id, each.label, each.to) for each in pictures], meaning)
    space.learn(task, [each.id for each in pictures], wait=wait)
    return done


Pictures = Annotated[list[Seen], Body(embed=True, description="Each has an id and its label now.")]


@router.post("/tasks/{task}/pictures/delete")
def delete_pictures(
    space: Space, task: Task, pictures: Pictures, wait: Wait = True, for_good: ForGood = False
) -> Done:
    """Forget pictures, and delete their uploads from the disk."""
    done = task.editor.delete([(each.id, each.label) for each in pictures], for_good=for_good)
    space.learn(task, (), wait=wait)
    return done


@router.post("/tasks/{task}/pictures/confirm")
def confirm_labels(task: Task, pictures: Pictures) -> Done:
    """Say that these labels are right, so that they are no longer suspects."""
    return task.editor.confirm({each.id: each.label for each in pictures if each.label})


@router.post("/tasks/{task}/steps/{step}/undo")
def undo_step(
    space: Space,
    task: Task,
    step: Annotated[int, InPath(description="The `step` that an action gave.")],
    along: Annotated[
        list[int] | None, Query(description="A later step that may be undone with it. Repeat it.")
    ] = None,
    wait: Wait = True,
    for_good: ForGood = False,
) -> Done:
    """Reverse one step. If others rest on it, the refusal lists them as `later`."""
    done = space.undo(task, step, along or (), for_good=for_good)
    space.learn(task, (), wait=wait)
    return done


@router.get("/tasks/{task}/inbox")
def review_inbox(space: Space, task: Task) -> Json:
    """The unlabelled `pictures` in the order of `diki suggest`, each with the task's guess, and
    `groups` of look-alikes among those that fit no class.
    """
    space.learn(task, (), wait=True)
    return task.views.inbox()


@router.get("/tasks/{task}/suspects")
def list_suspects(task: Task) -> list[Json]:
    """The first 50 of `diki audit`'s suspects, each with its `neighbours`. Those that score 0.8 or
    more are `likely`.
    """
    return task.views.suspects()


@router.post("/tasks/{task}/answers")
def answer(
    space: Space,
    task: Task,
    images: Images,
    map: Annotated[bool, Query(description="Also draw the map, which takes longer.")] = False,
) -> list[Json]:
    """A prediction for each image, with its `picture`, its `neighbours`, and the class that it is
    `taught` as. The images are not kept.
    """
    check_image_count(len(images))
    space.learn(task, (), wait=True)
    return [
        task.views.answer(image.file.read(), MAX_PIXELS, with_map=map) | {"image": image.filename}
        for image in images
    ]


@router.post("/tasks/{task}/training", status_code=202)
def start_training(task: Task) -> Json:
    """Train a branch in the background, and give the task's state."""
    task.training.start()
    return task.state()


@router.delete("/tasks/{task}/training", status_code=204, response_class=Response)
def cancel_training(task: Task) -> None:
    """Cancel the training. The task stays as it is."""
    task.training.cancel()


@router.delete("/tasks/{task}/branch", status_code=204, response_class=Response)
def remove_branch(task: Task) -> None:
    """Make it a task of `ridge` again."""
    task.training.remove_branch()


@router.get("/tasks/{task}/versions")
def list_versions(task: Task) -> list[Json]:
    """What `diki history --json` prints."""
    return [version.to_dict() for version in task.contents.file.versions()]


@router.get("/tasks/{task}/file", response_class=Response)
def download_task(
    space: Space,
    task: Task,
    sharing: Annotated[bool, Query(description="The copy without the examples.")] = False,
) -> Response:
    """The task's file, for the folder `tasks` of another bank on the same backbone."""
    space.finish(task)
    if sharing:
        return _exported(space, task, "task.safetensors")
    return Response(task.contents.file.whole(), media_type=_BYTES)


@router.get("/tasks/{task}/onnx", response_class=Response)
def download_onnx(
    space: Space,
    task: Task,
    int8: Annotated[bool, Query(description="With 8-bit weights.")] = False,
) -> Response:
    """What `diki export` writes."""
    space.finish(task)
    with _exporting:
        return _exported(space, task, "task.onnx", int8=int8)


def _exported(space: Workspace, task: OpenTask, name: str, *, int8: bool = False) -> Response:
    folder = tempfile.TemporaryDirectory()  # it also goes if the download is broken off
    report = space.bank.export(task.name, Path(folder.name, name), int8=int8)
    return FileResponse(report.file, media_type=_BYTES, background=BackgroundTask(folder.cleanup))
