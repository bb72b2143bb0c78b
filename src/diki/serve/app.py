"""The app, and the routes that every server has. They take uploads, never a path or a URL."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse

from diki import __version__
from diki.bank import Bank, backbone_of, views_of
from diki.data.images import Decoded, Preprocessing, decode
from diki.defaults import TOP
from diki.errors import (
    ConflictError,
    DamagedBankError,
    DikiError,
    IrreversibleError,
    LaterStepsError,
    NotFoundError,
    QuotaError,
    UsageError,
)
from diki.review.pages import inline_picture
from diki.serve.access import Access
from diki.serve.batcher import Batcher, Hint
from diki.serve.limits import (
    MAX_LABELS,
    MAX_PIXELS,
    MAX_WAITING_REQUESTS,
    FormRoute,
    Images,
    RequestGuard,
    check_image_count,
)
from diki.serve.metrics import Metrics
from diki.serve.site import add_pages
from diki.serve.teach import routes
from diki.serve.teach.workspace import Workspace

_WARNINGS = 3  # the most in one response, since proxies refuse a long header
_STATUS = {
    NotFoundError: 404,
    ConflictError: 409,
    QuotaError: 413,
    IrreversibleError: 428,
    DamagedBankError: 503,
}


async def _hint(
    request: Request,
    task: Annotated[str | None, Form(description="Ask this task alone.")] = None,
    label: Annotated[
        list[str] | None, Form(description="A label to choose from. Repeat it.")
    ] = None,
    template: Annotated[str | None, Form(description="The prompt for each label, with {}.")] = None,
    top: Annotated[int, Form(ge=1, description="How many labels to list.")] = TOP,
    min_accuracy: Annotated[
        float | None, Form(description="Accept only answers that are right this often.")
    ] = None,
    max_miss: Annotated[
        float | None, Form(description="Accept as good so that at most this share of defects pass.")
    ] = None,
) -> Hint:
    if "labels" in await request.form():  # Python's spelling; ignoring it would mislead
        raise UsageError("The form field is `label`. Repeat it for each label.")
    if label and len(label) > MAX_LABELS:
        raise UsageError(f"{len(label)} labels are over the limit of {MAX_LABELS}. Send fewer.")
    labels = tuple(text for text in label or () if text)  # a form sends its empty fields too
    return Hint(task or None, labels or None, template or None, top, min_accuracy, max_miss)


def create_app(bank: Bank, token: str | None = None, workspace: Workspace | None = None) -> FastAPI:
    """Build the app. No route can change the bank unless a running `workspace` is given."""
    app = FastAPI(title="diki", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class = FormRoute
    app.add_middleware(RequestGuard)
    app.add_middleware(Access, token=token, own_site_only=workspace is not None)
    for kind in (DikiError, RequestValidationError, 400):
        app.add_exception_handler(kind, _refuse)
    model_thread, counts = ThreadPoolExecutor(1), Metrics()
    batcher = Batcher(bank, model_thread, counts)
    decoding = ThreadPoolExecutor(MAX_WAITING_REQUESTS)

    async def decoded(images: list[UploadFile], hint: Hint) -> list[Decoded]:
        """Decode a request's images outside the batch, so that a large one holds up no one else."""
        check_image_count(len(images))
        loop = asyncio.get_running_loop()
        views = await loop.run_in_executor(decoding, views_of, bank, hint.task, hint.labels)
        return [await loop.run_in_executor(decoding, _decoded, it, *views) for it in images]

    @app.get("/health")
    async def health() -> dict[str, str]:
        """It needs no token."""
        return {"status": "ok"}

    @app.get("/tasks")
    def tasks() -> list[dict[str, Any]]:
        """The bank's tasks, as `diki tasks --json` lists them."""
        return [task.to_dict() for task in bank.tasks()]

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """The answers of `/predict`, counted for Prometheus."""
        return Response(counts.text(), media_type="text/plain; version=0.0.4")

    @app.post("/predict")
    async def predict(
        images: Images, hint: Annotated[Hint, Depends(_hint)], response: Response
    ) -> list[dict[str, Any]]:
        """One prediction for each image, in order. An unreadable image gets an `error`."""
        found = await batcher.predict(hint, await decoded(images, hint))
        if warnings := [*dict.fromkeys(each.warning for each in found if each.warning)]:
            response.headers["Diki-Warnings"] = json.dumps(warnings[:_WARNINGS])
        pairs = zip(images, found, strict=True)
        return [replace(each, image=image.filename).to_dict() for image, each in pairs]

    @app.post("/explain")
    async def explain(
        images: Images, hint: Annotated[Hint, Depends(_hint)]
    ) -> list[dict[str, Any]]:
        """As `/predict`, with the `picture` and the bank's `map` as data URLs."""
        if hint.min_accuracy is not None or hint.max_miss is not None:
            raise UsageError("Only /predict takes `min_accuracy` and `max_miss`.")
        loop = asyncio.get_running_loop()
        return [
            await loop.run_in_executor(model_thread, _explained, bank, hint, content)
            | {"image": image.filename}
            for image, content in zip(images, await decoded(images, hint), strict=True)
        ]

    if workspace:
        app.state.workspace = workspace
        app.include_router(routes.router)
    add_pages(app, teach=workspace is not None, has_text=backbone_of(bank).has_text)
    return app


def _decoded(upload: UploadFile, *views: Preprocessing) -> Decoded:
    """Decode an upload. It can be decoded again if a task with a new preprocessing appears."""
    upload.file.seek(0)
    image = decode(upload.file.read(), *views, max_pixels=MAX_PIXELS)
    return image._replace(again=partial(_decoded, upload))


def _explained(bank: Bank, hint: Hint, image: Decoded) -> dict[str, Any]:
    images: list[Any] = [image]
    if image.error:
        return bank.predict(images, **hint._asdict())[0].to_dict()
    (found,) = bank.explain(
        images,
        task=hint.task,
        labels=hint.labels,
        template=hint.template,
        neighbours=0,
        top=hint.top,
    )
    return found.prediction.to_dict() | {
        "picture": inline_picture(found.picture),
        "map": inline_picture(found.marked),
    }


def _refuse(request: Request, error: Exception) -> JSONResponse:
    """Answer an error with one sentence in `detail`. The status is 503 if the bank is at fault."""
    if isinstance(error, RequestValidationError):
        faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        remedy = " Upload files in the form field `images`." if "body.images" in faults else ""
        return JSONResponse({"detail": f"{faults}.{remedy}"}, 422)
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 422)
    body: dict[str, Any] = {"detail": getattr(error, "detail", str(error))}
    if isinstance(error, LaterStepsError):
        body["later"] = [{"step": step, "text": text} for step, text in error.later.items()]
    return JSONResponse(body, status)
