"""Videos as sources of frames, and sources that are live."""

import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import tiny
from PIL import Image

from diki import DikiError
from diki.backbone.encoder import Encoder
from diki.data.images import read_picture
from diki.data.video import frame_at, frames_of

RATE = 10


def write_video(file, images, codec="mpeg4", start=0, turn=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, RATE, {"g": "7", "bf": "2", "qscale": "1"})
        stream.width, stream.height = images[0].size
        stream.bit_rate = 4_000_000
        if turn:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("this PyAV cannot write a turned video")
            stream.set_display_rotation(turn)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = start + number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def greys(count):
    return [Image.new("RGB", (64, 48), (20 + 8 * n,) * 3) for n in range(count)]


@pytest.fixture
def clip(tmp_path):
    """Three seconds of a part, which has a defect in the second one."""
    frames = [tiny.part(n, "paint" if 10 <= n < 20 else None) for n in range(30)]
    return write_video(tmp_path / "line #1.mp4", frames)


@pytest.mark.parametrize("name", ["a.mp4", "a.MKV", "a.avi", "a.mts"])
def test_a_frame_is_the_same_by_its_name_as_in_turn(tmp_path, name):
    file = write_video(tmp_path / name, greys(25), start=0 if "avi" in name else 14)
    frames = list(frames_of(str(file), 0.6))
    assert [each.name.rpartition("=")[2] for each in frames] == ["0", "0.6", "1.2", "1.8", "2.4"]
    for number, frame in enumerate(frames):
        assert np.asarray(frame.picture).mean() == pytest.approx(20 + 48 * number, abs=3)
        assert read_picture(frame.name, at_least=9).tobytes() == frame.picture.tobytes()


def test_a_phones_video_is_turned_upright(tmp_path):
    stored = tiny.part(0, "paint")
    file = write_video(tmp_path / "phone.mov", [stored] * 2, turn=-90)
    expected = np.asarray(stored.rotate(-90, expand=True), int)
    assert np.abs(np.asarray(frame_at(str(file), 0)) - expected).mean() < 5


def test_predict_gives_a_row_with_its_time_for_each_frame(cli, empty_bank, clip):
    good = write_video(clip.parent / "part/good/a.mp4", [tiny.part(n) for n in range(40, 70)])
    empty_bank.learn(good.parents[1], every=0.1)
    rows = cli("predict", empty_bank.path, clip, "--format", "jsonl").rows
    assert [(row["image"], row["time"]) for row in rows] == [(str(clip), it) for it in (0, 1, 2)]
    assert max(rows, key=lambda row: row["novelty"])["time"] == 1 and not rows[1]["familiar"]
    assert [each.time for each in empty_bank.predict(clip, every=1.25)] == [0, 1.3, 2.5]
    assert len(empty_bank.predict(clip, every=0.001)) == 30
    assert "time" in cli("predict", empty_bank.path, clip).out.splitlines()[0]
    assert empty_bank.explain(f"{clip}#t=1")[0].prediction.region == pytest.approx(
        rows[1]["region"]
    )


def test_videos_in_a_folder_count_only_with_every(bank, clip, caplog):
    folder = tiny.write_folders(clip.parent / "photos", tiny.pairs("plants", 4))
    shutil.copy(clip, folder / "lime")
    assert len(bank.predict(folder)) == 8 and "--every" in caplog.text
    assert len(bank.predict(folder, every=1)) == 11
    report = bank.learn(folder, method="ridge")
    assert report.images == 8 and "--every" in report.warnings[0]
    assert bank.update("photos", folder, every=1).images == 11


def test_each_video_is_one_group_and_can_be_trained_on_and_forgotten(empty_bank, tmp_path):
    for name, colour in tiny.DOMAINS["plants"].items():
        for take in range(3):
            frames = [tiny.picture(colour, 100 * take + n) for n in range(10)]
            write_video(tmp_path / "plants" / name / f"{take}.mp4", frames)
    report = empty_bank.learn(tmp_path / "plants", method="ridge", every=0.5)
    assert (report.images, report.groups) == (12, 6)
    assert empty_bank.train("plants").training.outcome == "helped"
    moved = shutil.copytree(tmp_path / "plants", tmp_path / "moved")
    assert empty_bank.evaluate(moved, every=0.25).training_images == 24
    assert empty_bank.update("plants", forget=tmp_path / "plants/lime/0.mp4").changes.removed == 2


def test_frames_are_sorted_as_pictures(cli, bank, clip, tmp_path):
    assert cli("predict", bank.path, clip, "--sort-into", tmp_path / "sorted").code == 0
    files = sorted(tmp_path.glob("sorted/*/*"), key=lambda file: file.name)
    assert [file.name for file in files] == [f"line #1 0000{n}.000.png" for n in range(3)]


@pytest.mark.parametrize("content", [b"", b"no video", b"ffconcat version 1.0\nfile other.mp4\n"])
def test_a_file_that_is_no_video_is_named(bank, clip, tmp_path, content):
    shutil.copy(clip, tmp_path / "other.mp4")
    folder = tiny.write_folders(tmp_path / "plants", tiny.pairs("plants", 4))
    for file in (tmp_path / "bad.mp4", folder / "lime/bad.mp4"):
        file.write_bytes(content)
    (found,) = bank.predict(tmp_path / "bad.mp4")
    assert found.image.endswith("bad.mp4") and "export it again" in found.error
    with pytest.raises(DikiError, match=r"bad\.mp4.*export it again"):
        bank.learn(folder, every=1)
    assert bank.learn(folder, every=1, skip_unreadable=True, method="ridge").images == 8


def test_a_wrong_call_is_explained(bank, clip, monkeypatch):
    assert "ends before" in bank.predict(f"{clip}#t=60")[0].error
    assert "no such file" in bank.predict("gone.mp4#t=1")[0].error
    with pytest.raises(DikiError, match="above 0"):
        bank.predict(clip, every=0)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DikiError, match=r'pip install "\.\[video\]"'):
        bank.predict(clip)


def test_a_live_source_is_answered_before_its_next_frame_is_taken(bank):
    taken, buffer = [], np.zeros((40, 40, 3), np.uint8)

    def camera():
        for image, name in tiny.pairs("cold", 2, seed=1):
            buffer[:] = image
            taken.append(name)
            yield buffer

    for count, found in enumerate(bank.iter_predict(camera()), 1):
        assert (len(taken), found.label) == (count, taken[-1])


def test_what_is_at_hand_is_still_batched(bank, data, monkeypatch):
    sizes, frozen = [], Encoder.frozen
    monkeypatch.setattr(Encoder, "frozen", lambda *it: sizes.append(len(it[1])) or frozen(*it))
    folder = data / "cold/test/blue"
    files = sorted(folder.iterdir())
    for source in (folder, files, iter([folder]), iter([files])):
        assert len(list(bank.iter_predict(source))) == 5
    assert len(bank.predict(iter(files))) == 5 and sizes == [5] * 5


@pytest.mark.slow
def test_a_path_on_standard_input_is_answered_before_the_next_comes(bank, data):
    command = [sys.executable, "-m", "diki", "predict", bank.path, "-", "--format", "jsonl"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        for name in ("blue", "teal"):
            print(next((data / "cold/test" / name).iterdir()), file=run.stdin, flush=True)
            assert f'"label": "{name}"' in run.stdout.readline()
