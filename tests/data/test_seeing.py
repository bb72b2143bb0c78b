"""What a task sees of an image: all of it, in its true colours, and under one scale."""

import io
import json
import shutil
import struct

import numpy as np
import onnxruntime
import pytest
import tifffile
import tiny
from PIL import Image, ImageCms
from serving import png, served
from tiny import FORMATS

from diki import Bank, DikiError
from diki.backbone import encoder
from diki.data.images import read_picture
from diki.errors import UnreadableImageError


def seen(bank, image, task=None):
    return np.asarray(bank.explain(image, task=task, neighbours=0)[0].picture, int)


def strips(count, seed=0):
    """The classes differ only at the left end."""
    found = []
    for name, colour in (("blue", (0, 0, 255)), ("red", (255, 0, 0))):
        for number in range(count):
            strip = tiny.picture((120,) * 3, 100 * seed + len(name) * 10 + number).resize((192, 32))
            strip.paste(colour, (0, 0, 32, 32))
            found.append((strip, name))
    return found


@pytest.mark.parametrize(
    ("family", "method"), [("dinov2", "ridge"), ("clip", "diki-plus"), ("clip", "diki")]
)
def test_a_new_task_sees_the_whole_picture(request, tmp_path, family, method):
    bank = Bank.create(tmp_path / "bank", backbone=request.getfixturevalue(family), **tiny.FP32)
    bank.learn(strips(8), task="t", method=method, epochs=1)
    assert seen(bank, strips(1)[1][0])[:, 0].tolist() == [[255, 0, 0]] * tiny.SIZE
    assert method == "diki" or bank.evaluate(strips(4, seed=1)).accuracy == 1


def test_zero_shot_keeps_the_models_crop_beside_such_a_task(clip, tmp_path):
    bank = Bank.create(tmp_path / "bank", backbone=clip, **tiny.FP32)
    test = strips(6, seed=1)
    images = [image for image, _ in test]
    untaught = bank.predict(images, labels=["x", "y"])
    bank.learn(strips(8), task="t", method="ridge")
    assert [it.top for it in bank.predict(images, labels=["x", "y"])] == [it.top for it in untaught]
    assert [it.label for it in bank.predict(images, labels=["blue", "red"])] == [n for _, n in test]


def test_zero_shots_accuracy_is_that_of_the_models_crop(clip, tmp_path):
    bank = Bank.create(tmp_path / "bank", backbone=clip, **tiny.FP32)
    strip = tiny.images("cold")[0].resize((960, 32))
    strip.paste(tiny.images("warm")[0].resize((32, 32)), (464, 0))
    cropped, whole = bank.predict([strip, strip.resize((32, 32))], labels=["piano", "sky"])
    assert (cropped.label, whole.label) == ("sky", "piano")
    names = {"blue": "piano", "red": "sky"}
    bank.learn([(image, names[name]) for image, name in strips(8)], task="t", method="ridge")
    assert bank.evaluate([(strip, "sky")]).zero_shot_accuracy == 1


@pytest.mark.slow
def test_a_stored_task_keeps_its_crop_through_an_update_and_an_export(clip, tmp_path):
    def cropping(header, arrays):
        header["preprocessing"] |= {"shorter_side": tiny.SIZE, "verbatim": True}

    bank = Bank.create(tmp_path / "bank", backbone=clip, **tiny.FP32)
    bank.learn(tiny.pairs("warm"), task="old", method="ridge")
    tiny.rewrite(bank, "old", cropping)
    bank.learn(strips(8), task="new", method="ridge")
    bank.update("old", tiny.pairs("plants"))
    strip = tiny.images("plants")[0].resize((192, 32))
    strip.paste((255, 0, 0), (0, 0, 32, 32))
    assert np.array_equal(seen(bank, strip, "old"), strip.crop((80, 0, 112, 32)))
    asked = [strip, strips(1, seed=1)[1][0]]
    assert [(it.task, it.label) for it in bank.predict(asked)] == [("old", "lime"), ("new", "red")]
    for task in ("old", "new"):
        session = onnxruntime.InferenceSession(bank.export(task, tmp_path / "t.onnx").file)
        found = session.run(None, {"image": np.asarray(strip)})[0]
        assert found == pytest.approx(bank.predict_proba(strip, task=task)[0], abs=1e-3)


@pytest.fixture
def thermal_bank(empty_bank):
    empty_bank.learn(tiny.thermal_pairs(), task="heat", method="ridge")
    return empty_bank


def test_a_narrow_range_is_stretched_by_one_scale_that_the_task_keeps(thermal_bank):
    frame = tiny.thermal("spot", 99)
    first = seen(thermal_bank, frame)
    assert first.max() - np.median(first) >= 128
    thermal_bank.update("heat", [(tiny.thermal("spot", 5, background=29_490), "warm")])
    reopened = Bank.open(thermal_bank.path, **tiny.FP32)
    assert np.array_equal(seen(reopened, frame), first)
    warmer = seen(reopened, tiny.thermal("spot", 99, background=29_480))
    assert np.median(warmer) - np.median(first) == pytest.approx(20 / 300 * 255, abs=1)


@pytest.mark.parametrize("is_deep_task", [False, True])
def test_a_hot_pixel_does_not_darken_a_frame(empty_bank, is_deep_task):
    def deep(image, hot):
        values = np.asarray(image.convert("L"), np.uint16) * 16
        values[7, 7] = 65535 if hot else values[7, 7]
        return Image.fromarray(values)

    pairs = [(deep(it, True) if is_deep_task else it, name) for it, name in tiny.pairs("warm", 4)]
    empty_bank.learn(pairs, task="t", method="ridge")
    image = tiny.images("warm")[0]
    assert (
        np.abs(seen(empty_bank, deep(image, True)) - seen(empty_bank, image.convert("L"))).mean()
        < 1
    )


def test_a_dark_frame_of_a_16_bit_camera_stays_dark(empty_bank):
    grey = [(np.asarray(it.convert("L"), np.uint16), name) for it, name in tiny.pairs("warm", 4)]
    empty_bank.learn(
        [(Image.fromarray(257 * it), name) for it, name in grey], task="t", method="ridge"
    )
    assert seen(empty_bank, Image.fromarray(16 * grey[0][0])).max() <= 16


@pytest.mark.parametrize(
    "odd", [tiny.thermal("spot", 0, background=50_000), Image.new("F", (40, 40), 0.5)]
)
def test_a_frame_off_the_scale_is_neither_learned_nor_accepted(thermal_bank, odd):
    with pytest.raises(DikiError, match="do not fit the task's scale"):
        thermal_bank.update("heat", [(odd, "spot")])
    with pytest.raises(DikiError, match=r"\(1\):\n  image 0 .* do not fit"):
        thermal_bank.learn([(odd, "spot"), *tiny.thermal_pairs(12)], task="other")
    (found,) = thermal_bank.predict(odd, min_accuracy=0.5)
    assert "do not fit" in found.warning and found.accepted is False


def test_the_first_deep_images_of_an_update_set_the_scale(bank):
    bank.update("cold", tiny.thermal_pairs())
    assert tiny.stored(bank, "cold")[0]["preprocessing"]["levels"] == [29_410, 29_710]
    assert bank.update("cold", forget=tiny.thermal_pairs()[0][0]).changes.removed == 1


def test_each_task_has_its_own_scale_in_one_question(thermal_bank, monkeypatch):
    cold = [
        (tiny.thermal(shape, n, 8000), f"cold {shape}")
        for _, shape in tiny.thermal_pairs(1)
        for n in range(6)
    ]
    thermal_bank.learn(cold, task="cold", method="ridge")
    frames = [tiny.thermal("spot", 50), tiny.thermal("spot", 50, 8000)]
    assert [found.task for found in thermal_bank.predict(frames)] == ["heat", "cold"]
    with served(thermal_bank) as client:
        found = client.post("/predict", files=[("images", png(it)) for it in frames]).json()
    assert [each["task"] for each in found] == ["heat", "cold"]
    rows, frozen_pass = [], encoder.frozen_pass
    monkeypatch.setattr(
        encoder, "frozen_pass", lambda *given: rows.append(len(given[1])) or frozen_pass(*given)
    )
    thermal_bank.predict(tiny.images("warm"), labels=["spot", "cat"])
    assert sum(rows) == 12  # an ordinary photo is the same to all, and takes one pass


@pytest.mark.slow
def test_an_export_states_the_scale(thermal_bank, tmp_path):
    report = thermal_bank.export("heat", tmp_path / "t.onnx", check=tiny.thermal_pairs(2, seed=1))
    metadata = onnxruntime.InferenceSession(report.file).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["levels"]) == [29_410, 29_710] and report.agreement == 1


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    count = struct.unpack_from(">I", profile, 128)[0]
    tags = {bytes(profile[at : at + 4]): at for at in range(132, 132 + 12 * count, 12)}
    for old, new in ((b"rXYZ", b"bXYZ"), (b"bXYZ", b"rXYZ")):
        profile[tags[old] : tags[old] + 4] = new
    return bytes(profile)


def saved(image, kind="PNG", **options):
    image.save(encoded := io.BytesIO(), kind, **options)
    return encoded.getvalue()


def tiff(values, **options):
    tifffile.imwrite(encoded := io.BytesIO(), values, **options)
    return encoded.getvalue()


BLUE = Image.new("RGB", (16, 16), (40, 60, 200))


@pytest.mark.parametrize(
    "source",
    [
        *(
            saved(BLUE, kind, icc_profile=swapped_profile())
            for kind in ("PNG", "JPEG", "TIFF", "WEBP")
        ),
        saved(BLUE.convert("RGBA"), icc_profile=swapped_profile()),
        Image.open(io.BytesIO(saved(BLUE.quantize(), icc_profile=swapped_profile()))),
        tiff(np.asarray(BLUE, "u2") * 257, photometric="rgb", iccprofile=swapped_profile()),
    ],
    ids=range(7),
)
def test_a_colour_profile_is_applied(source):
    assert np.abs(np.asarray(read_picture(source, at_least=16), int) - (200, 60, 40)).max() <= 3


@pytest.mark.parametrize(
    "profile",
    [b"broken", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()],
    ids=range(2),
)
def test_a_broken_or_an_srgb_profile_changes_no_pixel(profile):
    image = tiny.images("warm")[0]
    found = read_picture(saved(image, icc_profile=profile), at_least=16)
    assert np.array_equal(found, image)


PLANES = np.array([30, 200, 90], "u1")[:, None, None] * np.ones((8, 9), "u1")


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (tiff(PLANES, imagej=True, metadata={"axes": "CYX"}), (30, 200, 90)),
        (tiff(PLANES * np.uint16(257), imagej=True, metadata={"axes": "CYX"}), (30, 200, 90)),
        (tiff(PLANES, ome=True, photometric="minisblack", metadata={"axes": "CYX"}), (30, 200, 90)),
        (tiff(PLANES[:2], imagej=True, metadata={"axes": "CYX"}), (30, 200, 0)),
        (tiff(PLANES[:2], photometric="minisblack", planarconfig="separate"), (30, 200, 0)),
    ],
    ids=range(5),
)
def test_the_channels_of_a_stack_are_red_green_and_blue(content, colour):
    assert read_picture(content, at_least=8).getcolors() == [(72, colour)]


@pytest.mark.parametrize(
    "content",
    [
        tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}),
        tiff(np.concatenate([PLANES, PLANES[:1]]), imagej=True, metadata={"axes": "CYX"}),
        saved(BLUE.convert("L"), "TIFF", save_all=True, append_images=[BLUE.convert("L")] * 2),
    ],
    ids=range(3),
)
def test_any_other_stack_is_refused(content):
    with pytest.raises(UnreadableImageError, match=r"stack of \d planes does not say which"):
        read_picture(content, at_least=8)


def test_a_stored_task_reads_as_it_learned(tmp_path, stored_backbone):
    bank = Bank.open(shutil.copytree(FORMATS / "bank-2", tmp_path / "bank"), **tiny.FP32)
    bank.update("cold", tiny.pairs("plants"))
    bank.learn(tiny.pairs("warm"), task="new", method="ridge")
    profiled = saved(BLUE, icc_profile=swapped_profile())
    stack = tiff(PLANES, imagej=True, metadata={"axes": "CYX"})
    assert seen(bank, profiled, "cold")[0, 0].tolist() == [40, 60, 200]
    assert seen(bank, stack, "cold")[0, 0].tolist() == [30, 30, 30]
    assert seen(bank, tiny.thermal("spot", 0), "cold").max() == 115
    assert seen(bank, stack, "new")[0, 0].tolist() == [30, 200, 90]


def test_with_bgr_arrays_are_read_as_opencv_gives_them(bank, tmp_path):
    opencv = Bank.open(bank.path, bgr=True, **tiny.FP32)
    images = tiny.images("warm")
    frames = np.stack(images)[..., ::-1]
    with_alpha = np.dstack([frames[0], np.full((40, 40), 255, "u1")])
    tiny.assert_same_answers(opencv.predict(frames), bank.predict(images))
    tiny.assert_same_answers(opencv.predict([with_alpha, images[0]]), bank.predict(images[0]) * 2)
    assert np.array_equal(opencv.embed(frames), bank.embed(images))
    pairs = [(np.asarray(image)[..., ::-1], name) for image, name in tiny.pairs("plants")]
    opencv.learn({"train": pairs[1:]}, task="t", method="ridge")
    opencv.update("t", pairs[:1])
    assert bank.update("t", tiny.pairs("plants")).changes.added == 0
    assert opencv.evaluate(pairs, task="t").training_images == 20
    assert opencv.update("t", forget=pairs[0][0]).changes.removed == 1


def test_a_class_that_the_scale_would_clip_away_is_refused(empty_bank):
    flat = [(tiny.thermal("spot", n).crop((0, 34, 40, 40)), "ok") for n in range(6)]
    empty_bank.learn(flat, task="t", method="ridge")
    with pytest.raises(DikiError, match="do not fit the task's scale"):
        empty_bank.update("t", tiny.thermal_pairs())


def test_the_scale_holds_a_frame_that_is_only_warmer_than_the_rest(empty_bank):
    warmer = tiny.thermal("spot", 0, background=29_760)
    report = empty_bank.learn([(warmer, "spot"), *tiny.thermal_pairs(20)], task="t", method="ridge")
    assert report.images == 41 and seen(empty_bank, warmer).max() < 255


def palette(entries):
    colours = np.zeros((3, entries), np.uint16)
    colours[:, entries - 9] = np.array([200, 60, 40]) * 257
    values = np.full((16, 16), entries - 9, np.uint8 if entries == 256 else np.uint16)
    return values, {"photometric": "palette", "colormap": colours}


@pytest.mark.parametrize("form", [{}, {"bigtiff": True}, {"bigtiff": True, "byteorder": ">"}])
@pytest.mark.parametrize(
    ("values", "options", "colour"),
    [
        (*palette(256), (200, 60, 40)),
        (*palette(65536), (200, 60, 40)),
        (np.ones((16, 16), bool), {"photometric": "minisblack"}, (255, 255, 255)),
        (np.ones((16, 16), bool), {"photometric": "miniswhite"}, (0, 0, 0)),
        (np.full((16, 16, 3), (200, 60, 40), np.uint8), {"compression": "jpeg"}, (200, 60, 40)),
        (np.full((16, 16, 3), (100, 94, 200), np.uint8), {"photometric": "ycbcr"}, (200, 60, 40)),
        (np.full((16, 16, 3), (120, 55, 44), np.uint8), {"photometric": "cielab"}, (200, 60, 40)),
    ],
)
def test_a_tiff_of_coded_colours_is_read_in_any_byte_order(tmp_path, form, values, options, colour):
    if options.get("photometric") == "ycbcr" and int(Image.__version__.split(".")[0]) < 13:
        pytest.skip("this Pillow refuses uncompressed YCbCr")
    tifffile.imwrite(tmp_path / "a.tif", values, **options, **form)
    found = read_picture(tmp_path / "a.tif", at_least=16).getpixel((3, 3))
    assert found == pytest.approx(colour, abs=2)
