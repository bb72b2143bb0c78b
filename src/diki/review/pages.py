"""Self-contained pages: one template engine, which escapes everything, and inline pictures."""

import base64
import io
from functools import cache
from typing import Any

from PIL import Image


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # it would slow a cold start

    return Environment(
        loader=PackageLoader("diki.review"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(**values).encode(errors="backslashreplace")


def inline(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def inline_picture(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=88)
    return inline(encoded.getvalue(), "jpeg")
