"""Task names, which are file names and must be safe on every disk that a bank is copied to."""

import re
import unicodedata

from diki.errors import UsageError

_MAX_BYTES = 200
_FORBIDDEN = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]'
    r"|^[. ]|[. ]$|^$"
    r"|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)",  # devices on Windows
    re.IGNORECASE,
)


def checked_name(name: str) -> str:
    if _FORBIDDEN.search(name) or len(name.encode()) > _MAX_BYTES:
        raise UsageError(
            f"{name[:80]!r} cannot name a task, since it is also the task's file name. Name it "
            f"with letters, digits, spaces, '-' and '_', up to {_MAX_BYTES} bytes."
        )
    return unicodedata.normalize("NFC", name)
