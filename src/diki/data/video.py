"""The frames of a video, read by PyAV.

A frame goes by its video's path and its time in seconds, as in `line.mp4#t=12.04`. That name works
wherever the path of an image does, so a task finds such an example again as it finds any other.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image

from diki.data.file_kinds import VIDEO, unsupported_kind
from diki.errors import UnreadableImageError, UsageError, needs_extra

TIME_MARK = "#t="
_FRAME = re.compile(rf"(.+){TIME_MARK}(\d+(?:\.\d+)?)", re.DOTALL)
# PyAV also opens playlists, which could name any file or host.
_CONTAINERS = "mov,matroska,avi,flv,mpeg,mpegts,mpegvideo,m4v,asf"
_ROUNDING = 5e-4  # times are written to the millisecond


@dataclass(frozen=True)
class VideoFrame:
    """A frame that has been read already, or else the reason why the video could not be."""

    name: str
    picture: Image.Image | UnreadableImageError


def check_every(every: float | None) -> None:
    if every is not None and not 0 < every < math.inf:
        raise UsageError(f"The seconds between frames must be above 0, not {every}.")


def is_video(path: str | None) -> bool:
    return path is not None and unsupported_kind(path, b"") is VIDEO and is_on_disk(path)


def file_and_time(path: str) -> tuple[str, float | None]:
    """Split the name of a frame. Any other path stays whole, and has no time."""
    found = _FRAME.fullmatch(path)
    if found and unsupported_kind(found[1], b"") is VIDEO:
        return found[1], float(found[2])
    return path, None


def is_on_disk(path: str) -> bool:
    """Say whether an image's file, or a frame's video, is there."""
    return os.path.isfile(file_and_time(path)[0])  # noqa: PTH113 (false for impossible names too)


def frames_of(video: str, every: float) -> Iterator[VideoFrame]:
    """Read a frame every so many seconds. A fault ends them, under the video's own name."""
    try:
        for time, frame in _sampled(video, every):
            yield VideoFrame(frame_name(video, time), _upright(frame))
    except UnreadableImageError as error:
        yield VideoFrame(video, error)


def frame_names(video: str, every: float) -> list[str]:
    """Name a frame every so many seconds. A fault ends them with one that cannot be read."""
    times: list[float] = []
    try:
        times.extend(time for time, _ in _sampled(video, every))
    except UnreadableImageError:
        times.append(times[-1] + every if times else 0)
    return [frame_name(video, time) for time in times]


def frame_name(video: str, time: float) -> str:
    return f"{video}{TIME_MARK}{time:.3f}".rstrip("0").removesuffix(".")


def frame_at(video: str, time: float) -> Image.Image:
    """Read the first frame from that time on."""
    if not is_on_disk(video):
        raise UnreadableImageError("no such file; check the path")
    for start in (time, 0):  # in a file with no index, a seek may land too late
        with _decoding(video, start) as frames:
            for at, (its_time, frame) in enumerate(frames):
                if start and not at and its_time > time + _ROUNDING:
                    break
                if its_time >= time - _ROUNDING:
                    return _upright(frame)
    raise UnreadableImageError("the video ends before that time")


def group_of(video: str) -> str:
    """Name a video by its content, which stays the same wherever the file is moved."""
    with Path(video).open("rb") as file:
        return f"video {xxhash.xxh3_64_hexdigest(file.read(2**20))} {file.seek(0, os.SEEK_END)}"


def _sampled(video: str, every: float) -> Iterator[tuple[float, Any]]:
    with _decoding(video, 0) as frames:
        due = 0.0
        for time, frame in frames:
            if time + _ROUNDING >= due:
                yield time, frame
                due = ((time + _ROUNDING) // every + 1) * every
    if not due:
        raise UnreadableImageError("the video has no frame; copy or export it again")


@contextmanager
def _decoding(video: str, start: float) -> Iterator[Iterator[tuple[float, Any]]]:
    """Decode from the key frame before `start`. Times count from the video's first frame."""
    with needs_extra("video"):
        import av

    try:
        with (
            Path(video).open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container,
        ):
            if not container.streams.video:
                raise UnreadableImageError("the file holds no video; give one that does")
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            frames: Iterator[Any] = container.decode(stream)
            if (first := next(frames, None)) is None:
                yield iter(())
                return
            frames = itertools.chain([first], frames)
            if start:
                container.seek(first.pts + int(start / first.time_base), stream=stream)
                frames = container.decode(stream)
            yield ((frame.time - first.time, frame) for frame in frames)
    except (av.FFmpegError, OSError, TypeError) as error:  # a TypeError is a frame with no time
        cause = getattr(error, "strerror", None) or "its frames have no times"
        raise UnreadableImageError(
            f"the video cannot be read ({cause}); copy or export it again"
        ) from error


def _upright(frame: Any) -> Image.Image:
    """A phone stores its frames as the sensor lay, with the angle beside them."""
    picture: Image.Image = frame.to_image()
    return picture.rotate(frame.rotation, expand=True)
