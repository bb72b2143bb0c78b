"""What a teacher is shown of a task. None of it changes a label."""

from dataclasses import asdict
from itertools import islice
from typing import Any

import torch

from diki.backbone.encoder import ADAPTED, Encoder, Features, head_shares
from diki.data.images import decode, digest
from diki.data.origins import example_digest, example_id
from diki.defaults import TOP
from diki.errors import NotFoundError, UsageError
from diki.model.predictions import answer_stream, prediction_of
from diki.model.question import Question
from diki.results import Suspect
from diki.review.audit import neighbours_of
from diki.review.explain import picture_seen, seen_and_marked
from diki.review.neighbours import nearest
from diki.review.pages import inline_picture
from diki.serve.teach.assessment import SURE_SUSPECT, Standing, advise, assess
from diki.serve.teach.contents import Contents, CurrentContents
from diki.serve.teach.history import Place
from diki.serve.teach.inbox import guesses, look_alike_groups, unfamiliar_rows
from diki.serve.teach.uploads import LARGE, THUMBNAIL, jpeg

Json = dict[str, Any]
_NEIGHBOURS = 4
_SUSPECTS = 50


class TaskViews:
    def __init__(self, current: CurrentContents, encoder: Encoder):
        self._current, self._encoder, self._backbone = current, encoder, encoder.backbone

    def pictures(self, label: Place) -> list[Json]:
        """List the pictures of a class, or of the inbox, the latest first."""
        contents = self._current()
        place = None if label is None else contents.known_class(label)
        return [_listed(contents, each) for each in reversed(contents.at(place))]

    def picture(self, identity: str, *, large: bool) -> bytes:
        contents = self._current()
        if identity in contents.places:
            if not large and (thumbnail := self._current.catalogue.thumbnail(identity)):
                return thumbnail
            file = contents.file(identity)
            if file and not contents.read(identity).error:
                return jpeg(file, LARGE if large else THUMBNAIL, contents.preprocessing)
        raise NotFoundError("That picture is not here.")

    def assessment(self, *, may_train: bool) -> Json:
        contents = self._current()
        found = assess(contents.stored.fit(self._backbone))
        suspects = self._suspects(contents).values()
        sure = sum(suspect.score >= SURE_SUSPECT for suspect in suspects)
        inbox, is_learning = len(contents.at(None)), bool(contents.pending)
        standing = Standing(contents.counts, contents.good, inbox, sure, is_learning, may_train)
        advice = [] if contents.stored.refusal else advise(found, standing)
        return asdict(found) | {"likely_wrong": sure, "advice": list(map(asdict, advice))}

    def suspects(self) -> list[Json]:
        contents = self._current.teachable()
        task, examples = contents.stored.task, contents.stored.examples
        shown = dict(islice(self._suspects(contents).items(), _SUSPECTS))
        near = neighbours_of(shown, examples, task) if task and examples else []
        return [
            _named(contents, suspect)
            | {"likely": suspect.score >= SURE_SUSPECT}
            | {"neighbours": [_named(contents, each) for each in its]}
            for suspect, its in zip(shown.values(), near, strict=True)
        ]

    def inbox(self) -> Json:
        """List the inbox in the order to label it. Unencoded pictures come last, with no guess."""
        contents, depth = self._current.teachable(), self._backbone.depth
        task, examples = contents.stored.task, contents.stored.examples
        parts = task.parts - {ADAPTED} if task else set(head_shares(depth))
        encodings = {each: contents.encodings.get(each) for each in contents.at(None)}
        known = {
            each: its.features.only(parts)
            for each, its in encodings.items()
            if its and parts <= its.features.parts.keys()
        }
        identities, order, groups = list(known), {}, []
        if known:
            pile = Features.join([*known.values()]).to(torch.float32)
            unfit, shares = list(range(len(pile))), head_shares(depth)
            if task and task.ridge_member and examples:
                found = guesses(task, examples, pile, [*map(example_digest, known)])
                order = {identities[row]: guess._asdict() for row, guess in found.items()}
                unfit, shares = unfamiliar_rows(found), task.ridge_member.ridge.shares
            groups = [
                [identities[row] for row in rows] for rows in look_alike_groups(pile, unfit, shares)
            ]
        pictures = [_listed(contents, each) | order.get(each, {}) for each in order | encodings]
        return {"pictures": pictures, "groups": groups}

    def answer(self, content: bytes, max_pixels: int, *, with_map: bool) -> Json:
        """Predict for an upload, and add the nearest examples and the class it was taught as."""
        contents, name = self._current(), self._current.file.name
        if (task := contents.stored.task) is None:
            raise UsageError("This task has learned nothing yet. Add pictures to a class first.")
        question = Question(self._backbone, {name: task}, named=True)
        image = decode(content, *task.views, max_pixels=max_pixels)
        ((_, found),) = answer_stream(self._encoder, question, [image], lambda warning: None)
        prediction = prediction_of(question, image, found, TOP)
        if found is None or image.pixels is None:
            return prediction.to_dict()
        identity, picture = example_id(digest(image.pixels)), picture_seen(question, image, found)
        answer: Json = prediction.to_dict() | {
            "warning": prediction.warning,
            "id": identity,
            "taught": contents.places.get(identity),
            "neighbours": [],
            "picture": inline_picture(picture),
        }
        if task.ridge_member and (examples := contents.stored.examples):
            (near,) = nearest(examples, task.ridge_member.ridge, found.features, _NEIGHBOURS)
            answer["neighbours"] = [_named(contents, each) for each in near]
        if with_map:
            answer["map"] = inline_picture(seen_and_marked(question, image, found)[-1])
        return answer

    def _suspects(self, contents: Contents) -> dict[int, Suspect]:
        confirmed = self._current.catalogue.table("confirmed")
        return {
            row: suspect
            for row, suspect in contents.stored.suspects(self._backbone).items()
            if contents.is_at(suspect.id, suspect.label)
            and confirmed.get(suspect.id) != suspect.label
        }


def _listed(contents: Contents, identity: str) -> Json:
    picture = contents.pictures.get(identity)
    error = {"error": picture.error} if picture and picture.error else {}
    return {"id": identity, "image": contents.name(identity), **error}


def _named(contents: Contents, example: Any) -> Json:
    """Give a suspect or neighbour as JSON, with its file's name in place of a local path."""
    return asdict(example) | {"image": contents.name(example.id)}
