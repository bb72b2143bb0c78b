"""Every form of an image gives the pixels of its clean twin."""

import io
import struct
import subprocess
import sys
import threading
import time
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import tiny
from PIL import Image
from pillow_heif import register_heif_opener

from diki.data import images
from diki.data.colours import Scaler
from diki.data.images import Budget, Preprocessing, decode_all, read_picture
from diki.errors import UnreadableImageError

register_heif_opener()  # to write such files
ROWS, COLUMNS = np.mgrid[:48, :64]
CLEAN = Image.fromarray(np.dstack([4 * COLUMNS, 5 * ROWS, 255 - 2 * COLUMNS]).astype(np.uint8))
GREY = (4 * COLUMNS * (ROWS > 8)).astype(np.uint8)


def assert_reads_as(file, twin, within=0):
    """As a path, as bytes and as a PIL image."""
    for source in (file, str(file), file.read_bytes(), Image.open(file)):
        found = np.asarray(read_picture(source, at_least=64), float)
        assert np.abs(found - np.asarray(twin.convert("RGB"))).mean() <= within


@pytest.mark.parametrize(
    ("kind", "within"),
    [
        ("PNG", 0),
        ("BMP", 0),
        ("PPM", 0),
        ("TIFF", 0),
        ("JPEG", 3),
        ("WEBP", 3),
        ("AVIF", 3),
        ("HEIF", 3),
        ("GIF", 6),
    ],
)
@pytest.mark.parametrize("name", ["a.JPG", "a"])
def test_a_format_is_known_by_its_content(tmp_path, kind, within, name):
    CLEAN.save(tmp_path / name, kind)
    assert_reads_as(tmp_path / name, CLEAN, within)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_exif_rotation_is_undone(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.rotate(90, expand=True).save(tmp_path / "a", kind, exif=exif.tobytes())
    assert_reads_as(tmp_path / "a", CLEAN, within=3)


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_only_the_first_frame_counts(tmp_path, kind):
    CLEAN.save(tmp_path / "a", kind, save_all=True, append_images=[CLEAN.rotate(180)])
    assert_reads_as(tmp_path / "a", CLEAN, within=6)


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG")])
def test_other_colour_models_keep_their_colours(tmp_path, mode, kind):
    CLEAN.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / "a", kind)
    assert_reads_as(tmp_path / "a", CLEAN, within=5)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_lies_over_white(tmp_path, mode):
    alpha = np.where(ROWS > 8, 255, 0).astype(np.uint8)
    picture = Image.fromarray(np.dstack([GREY, GREY, GREY, alpha]))
    (picture.quantize(256) if mode == "P" else picture.convert(mode)).save(tmp_path / "a.png")
    twin = Image.fromarray(np.where(ROWS > 8, GREY, 255).astype(np.uint8))
    assert_reads_as(tmp_path / "a.png", twin, within=5 * (mode == "P"))


@pytest.mark.parametrize(
    ("white", "dtype", "name"),
    [
        (65535, "u2", "a.png"),
        (65535, ">u2", "a.tif"),
        (4095, "u2", "a.png"),
        (255, "u2", "a.tif"),
        (4095, "i4", "a.tif"),
        (1, "f4", "a.tif"),
        (255, "f4", "a.tif"),
    ],
)
def test_deep_greys_are_scaled_by_their_white_level(tmp_path, white, dtype, name):
    Image.fromarray((GREY / 255 * white + 1e-6).astype(dtype)).save(tmp_path / name)
    assert_reads_as(tmp_path / name, Image.fromarray(GREY), within=0.1)


def test_arrays_of_bytes_are_images_and_other_arrays_are_not():
    assert read_picture(np.asarray(CLEAN), at_least=64) == CLEAN
    assert read_picture(GREY, at_least=64) == Image.fromarray(GREY).convert("RGB")
    with pytest.raises(UnreadableImageError, match=r"float64.*pass uint8"):
        read_picture(np.asarray(CLEAN) / 255, at_least=64)


def test_every_kind_of_source_gets_the_same_answer(bank, tmp_path):
    picture = tiny.images("warm")[0]
    picture.save(file := tmp_path / "a.png")
    found = bank.predict([file, file.read_bytes(), np.asarray(picture), picture])
    tiny.assert_same_answers(found, bank.predict(picture) * 4)
    assert [one.image for one in found] == [str(file), None, None, None]


def test_a_large_jpeg_is_decoded_at_a_reduced_size():
    CLEAN.resize((4000, 3000)).save(encoded := io.BytesIO(), "JPEG")
    assert read_picture(encoded.getvalue(), at_least=672).size == (1000, 750)


@pytest.mark.parametrize("side", [18_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    CLEAN.save(encoded := io.BytesIO(), "PNG")
    content = encoded.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    claimed = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    with pytest.raises(UnreadableImageError, match="300,000,000"):
        read_picture(claimed, at_least=64)


RGB = np.asarray(CLEAN)


def tiff(values, **options):
    tifffile.imwrite(encoded := io.BytesIO(), values, **options)
    return encoded.getvalue()


def pixels_of(content):
    return np.asarray(read_picture(content, at_least=64), int)


@pytest.mark.parametrize(
    ("white", "dtype"),
    [(4095, "u2"), (65535, ">u2"), (255, "u4"), (1, "f4"), (1, "f2"), (255, "f8")],
)
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_deep_colour_is_scaled_by_one_white_level(white, dtype, planes):
    values = (RGB / 255 * white + 1e-6).astype(dtype)
    values = values if planes == "contig" else values.transpose(2, 0, 1)
    content = tiff(values, photometric="rgb", planarconfig=planes, compression="lzw")
    assert np.array_equal(pixels_of(content), RGB)


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("alpha", [[], [np.full(GREY.shape, 65535)]])
def test_a_deep_colour_png_is_scaled_like_a_tiff(white, alpha):
    values = np.dstack([(RGB / 255 * white).round(), *alpha]).astype("u2")
    assert np.array_equal(pixels_of(imagecodecs.png_encode(values)), RGB)


def test_a_stored_task_reads_colour_of_a_full_16_bits_as_pillow_does():
    values = np.random.default_rng(0).integers(0, 65536, (9, 9, 3), dtype="u2")
    content = tiff(values, photometric="rgb")
    found = read_picture(content, at_least=64, scaler=Scaler(verbatim=True))
    assert np.array_equal(found, Image.open(io.BytesIO(content)))


@pytest.mark.parametrize(("white", "dtype"), [(255, "u1"), (4095, "u2"), (65535, "u2"), (1, "f4")])
def test_min_is_white_is_no_negative(white, dtype):
    content = tiff(((255 - GREY) / 255 * white + 1e-6).astype(dtype), photometric="miniswhite")
    assert np.array_equal(pixels_of(content)[..., 0], GREY)


def test_a_deep_tiff_is_turned_upright():
    values = np.rot90(RGB).astype("u2") * 257
    content = tiff(values, photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert np.array_equal(pixels_of(content), RGB)


@pytest.mark.parametrize(
    ("photometric", "extra"),
    [
        ("rgb", ["unspecified"]),
        ("rgb", ["unassalpha"]),
        ("rgb", ["unspecified"] * 2),
        ("minisblack", ["unspecified"] * 3),
    ],
)
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_near_infrared_is_no_transparency(photometric, extra, scale):
    more = [10 + GREY // 2] * (len(extra) if photometric == "rgb" else 1)
    options = {"photometric": photometric, "extrasamples": extra, "planarconfig": "contig"}
    assert np.array_equal(pixels_of(tiff(np.dstack([RGB, *more]) * scale, **options)), RGB)


def test_a_band_that_only_claims_to_be_transparency_is_warned_of(empty_bank, caplog):
    pairs = [
        (tiff(np.dstack([image, np.full((40, 40), 10, "u1")]), photometric="rgb"), name)
        for image, name in tiny.pairs("warm", 4)
    ]
    report = empty_bank.learn(pairs, task="t", method="ridge")
    assert "near-infrared" in report.warnings[0] and "like this: 12" in report.warnings[0]
    caplog.clear()
    assert all("near-infrared" in it.warning for it in empty_bank.predict([*dict(pairs)]))
    assert len(caplog.records) == 1


@pytest.mark.parametrize("mark", ["unassalpha", "assocalpha"])
def test_a_cut_out_in_a_tiff_is_transparency(mark):
    shown = (ROWS > 8)[..., None]
    values = (np.dstack([RGB, np.full_like(GREY, 255)]) * shown).astype("u1")
    content = tiff(values, photometric="rgb", extrasamples=[mark])
    assert np.array_equal(pixels_of(content), np.where(shown, RGB, 255))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_white_shapes_on_a_transparent_ground_lie_over_black(tmp_path, mode):
    shape = np.where(ROWS > 8, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([shape | 255] * 3 + [shape])).convert(mode).save(tmp_path / "a.png")
    assert_reads_as(tmp_path / "a.png", Image.fromarray(shape))


def with_preview(**options):
    with tifffile.TiffWriter(encoded := io.BytesIO()) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1, **options)
        writer.write(RGB)
    return encoded.getvalue()


def test_a_preview_is_not_the_picture():
    assert np.array_equal(pixels_of(with_preview()), RGB)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(np.ones((9, 9, 13), "u2"), planarconfig="contig"), "TIFF with 13 bands"),
        (tiff(np.ones((13, 9, 9), "u1"), planarconfig="separate"), "TIFF with 13 bands"),
        (tiff(np.ones((9, 9), "c8")), "not supported"),
        (with_preview(subifds=1), "RAW"),
        (tiff(RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "RAW"),
        (bytes(128) + b"DICM" + bytes(99), "DICOM"),
        (tiff(RGB.astype("u2"))[:900], "damaged"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(UnreadableImageError, match=message):
        pixels_of(content)


def test_heic_alone_loads_its_library_and_says_so_if_it_is_gone(tmp_path):
    CLEAN.save(tmp_path / "a.heic"), CLEAN.save(tmp_path / "a.avif")
    script = """if True:
        import sys
        sys.modules["pillow_heif"] = None
        from diki.data.images import read_picture
        print(read_picture("a.avif", at_least=9).size)
        read_picture("a.heic", at_least=9)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"(64, 48)" in done.stdout and b"pip install pillow-heif" in done.stderr


def test_a_very_long_side_is_refused():
    Image.new("L", (1_000_001, 1)).save(encoded := io.BytesIO(), "PNG")
    with pytest.raises(UnreadableImageError, match="1,000,000 a side"):
        pixels_of(encoded.getvalue())


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16", "F"])
def test_a_huge_picture_is_shrunk_before_it_is_converted(monkeypatch, mode):
    deep = Image.fromarray((GREY.astype("u2") * 257).astype("u2" if mode == "I;16" else "f4"))
    picture = deep if mode in ("I;16", "F") else CLEAN.convert(mode)
    expected = np.asarray(read_picture(picture, at_least=9).reduce(4), int)
    monkeypatch.setattr(images, "PIXELS_IN_FLIGHT", 100)
    monkeypatch.setattr(images, "_factor", lambda area: 4)
    assert np.abs(pixels_of(picture) - expected).max() <= 1


def test_the_pixels_in_flight_are_bounded_across_threads(monkeypatch):
    monkeypatch.setattr(images, "_WORKERS", 4)  # however few cores there are
    monkeypatch.setattr(images, "_in_flight", Budget(CLEAN.width * CLEAN.height))
    busy, overlaps = threading.Lock(), []

    class Slow(Preprocessing):
        def scaled(self, picture):
            overlaps.append(busy.locked())
            with busy:
                time.sleep(0.01)

    list(decode_all([CLEAN, CLEAN.resize((99, 99))] * 3, Slow(9, None, 3, (), ()), ahead=6))
    assert overlaps == [False] * 6


def test_lack_of_memory_is_not_called_damage(monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr(images, "as_rgb", exhausted)
    with pytest.raises(UnreadableImageError, match="not enough memory"):
        pixels_of(CLEAN)


@pytest.mark.parametrize(
    ("value", "text"), [(-9999, "-9999"), (np.finfo("f4").min, "-3.402823e+38")]
)
def test_a_maps_margin_of_no_data_is_black(value, text):
    values = np.where((ROWS > 8)[..., None], RGB / 255, value).astype("f4")
    content = tiff(values, photometric="rgb", extratags=[(42113, "s", 0, text)])
    assert np.array_equal(pixels_of(content), RGB * (ROWS > 8)[..., None])


def test_near_infrared_with_a_black_margin_is_no_transparency():
    assert np.array_equal(pixels_of(tiff(np.dstack([RGB, GREY]), photometric="rgb")), RGB)


def test_a_faint_dark_mark_stays_on_white():
    values = np.dstack([0 * RGB, 25 * (ROWS > 8)]).astype("u1")
    assert np.unique(pixels_of(values)).tolist() == [230, 255]


@pytest.mark.parametrize("options", [{"bigtiff": True, "byteorder": ">"}, {"compression": "lerc"}])
def test_a_tiff_that_pillow_cannot_open_is_read(options):
    assert np.array_equal(pixels_of(tiff(RGB, **options)), RGB)
