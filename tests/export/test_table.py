"""`predict --out`: its columns, going on after a kill, and the counts that it ends with."""

import os
import shutil
import signal
import subprocess
import sys
from itertools import islice

import pandas as pd
import pytest
import tiny

from diki import DikiError

SUFFIXES = pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])


def read(file):
    if file.suffix == ".jsonl":
        return pd.read_json(file, lines=True, precise_float=True)
    return pd.read_csv(file) if file.suffix == ".csv" else pd.read_parquet(file)


@pytest.fixture
def photos(tmp_path):
    folder = tiny.write_folders(tmp_path / "photos", tiny.pairs("cold", 8, seed=1))
    (folder / "blue/broken.png").write_text("no image")
    (folder / "blue/000.png").rename(folder / 'blue/é, "odd".png')
    return folder


def stop_after(count, bank, photos, out, **options):
    stream = bank.iter_predict(photos, out=out, **options)
    assert len([*islice(stream, count + 1)]) == count + 1
    stream.close()


@SUFFIXES
def test_the_table_has_the_answers_and_a_column_for_each_top_label(cli, bank, photos, suffix):
    out = photos.parent / f"out/scores.{suffix}"
    options = ["--task", "cold", "--top", 2, "--precision", "fp32"]
    run = cli("predict", bank.path, photos, "--out", out, *options)
    assert (run.code, run.out, [*out.parent.iterdir()]) == (1, "", [out])
    table, expected = read(out), bank.predict(photos, task="cold")
    assert [*table.image] == [each.image for each in expected]
    assert [*table.error.notna()] == [each.error is not None for each in expected]
    table, expected = table[table.error.isna()], [each for each in expected if not each.error]
    assert [*table.label_2] == [each.top[1].label for each in expected]
    assert [*table.score_1] == pytest.approx([each.score for each in expected], abs=1e-5)
    assert {*table.version} == {bank.tasks()[0].version} and "label_3" not in table


@SUFFIXES
def test_a_stopped_run_goes_on_with_no_row_lost_or_doubled(bank, photos, suffix):
    out, images = photos.parent / f"scores.{suffix}", [photos, photos / "navy"]
    stop_after(12, bank, images, out)
    stream = bank.iter_predict(images, out=out)
    assert len([*stream]) == 21
    assert [*read(out).image] == [each.image for each in bank.predict(images)]
    summary = stream.summary()
    assert (summary.images, summary.resumed, summary.unreadable) == (33, 12, 1)
    assert bank.predict(images, out=out) == [] and len(read(out)) == 33


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("padding", [b"", b"\0" * 9])
def test_a_file_may_end_at_any_byte_of_a_row(bank, photos, suffix, padding):
    out, images = photos.parent / f"scores.{suffix}", [*(photos / "blue").glob("é*")] * 2
    bank.predict(images, out=out, top=1)
    whole = out.read_bytes()
    start = whole.rindex(b"\n", 0, -1) + 1
    for end in [*range(start, len(whole), 7), *range(len(whole) - 3, len(whole))]:
        out.write_bytes(whole[:end] + padding)
        bank.predict(images, out=out, top=1)
        assert [*read(out).image] == [*map(str, images)], end


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it sends SIGKILL")
def test_the_command_goes_on_after_a_kill(cli, bank, photos):
    script = """if True:
        import itertools, os, signal
        from diki.export.table import Table
        from diki.__main__ import main
        append, rows = Table.append, itertools.count()
        Table.append = lambda *it: append(*it) if next(rows) < 9 else os.kill(os.getpid(), 9)
        main()
    """
    words = ["predict", bank.path, photos, "--out", out := photos.parent / "out/scores.parquet"]
    assert subprocess.run([sys.executable, "-c", script, *words]).returncode == -signal.SIGKILL
    assert "had written 9 rows" in cli(*words).err
    assert read(out).image.is_unique and len(read(out)) == 25 and [*out.parent.iterdir()] == [out]


@SUFFIXES
def test_another_version_is_refused_until_it_is_undone(bank, photos, suffix):
    stop_after(5, bank, photos, out := photos.parent / f"out/scores.{suffix}")
    before = {file: file.read_bytes() for file in out.parent.iterdir()}
    old = bank.update("cold", tiny.pairs("plants")).previous_version
    with pytest.raises(DikiError, match=f"begun with version {old} of 'cold'"):
        bank.predict(photos, out=out)
    assert {file: file.read_bytes() for file in out.parent.iterdir()} == before
    bank.undo("cold")
    assert len(bank.predict(photos, out=out)) == 20


@SUFFIXES
@pytest.mark.parametrize("options", [{"top": 2}, {"task": "cold"}, {"labels": ["blue", "cat"]}])
def test_another_question_is_refused(bank, photos, suffix, options):
    bank.predict(photos, out=(out := photos.parent / f"scores.{suffix}"))
    with pytest.raises(DikiError, match="other options"):
        bank.predict(photos, out=out, **options)


@SUFFIXES
@pytest.mark.parametrize("is_table", [True, False])
def test_someone_elses_file_is_left_as_it_is(bank, photos, suffix, is_table):
    out, frame = photos.parent / f"labels.{suffix}", pd.DataFrame({"image": ["a.png"]})
    write = {"csv": frame.to_csv, "parquet": frame.to_parquet}.get(suffix)
    if not is_table:
        out.write_text("notes")
    elif write:
        write(out)
    else:
        out.write_text('{"image": "a.png"}')
    content = out.read_bytes()
    with pytest.raises(DikiError, match="left as it is"):
        bank.predict(photos, out=out)
    assert out.read_bytes() == content


@SUFFIXES
def test_only_new_changed_and_mended_images_are_answered_again(bank, photos, suffix, monkeypatch):
    bank.predict(photos, out=(out := photos.parent / f"scores.{suffix}"))
    for file in photos.glob("*/*"):
        os.utime(file, (1, 1))
    os.utime(out, (2, 2))
    again = [photos / "blue/001.png", photos / "blue/broken.png", photos / "blue/new.png"]
    for file in again:
        shutil.copy(photos / "teal/008.png", file)
    monkeypatch.chdir(photos)
    assert [each.label for each in bank.predict(["navy", "blue/new.png"], out=out)] == ["teal"] * 3
    assert len(read(out)) == 26 and (read(out).label == "teal").sum() == 11


@SUFFIXES
@pytest.mark.skipif(sys.platform != "linux", reason="it needs a name that is no Unicode")
def test_odd_names_stay_text_and_are_known_again(bank, tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "-a.png", "two\nlines.png", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        tiny.images("cold")[0].save(name)
    assert len(bank.predict(names, out=(out := tmp_path / f"scores.{suffix}"))) == 4
    assert bank.predict(names, out=out) == []
    assert suffix != "csv" or read(out).image[0] == "'=1+1.png"


@pytest.mark.parametrize("edit", ["line", "cell", "column", "parquet", "encoding"])
def test_what_someone_added_to_a_table_is_never_lost(bank, photos, edit):
    out = photos.parent / ("scores.parquet" if edit == "parquet" else "scores.csv")
    bank.predict(photos, out=out)
    if edit in ("column", "parquet"):
        table = read(out).assign(reviewed="yes")
        (table.to_csv if edit == "column" else table.to_parquet)(out, index=False)
    elif edit == "encoding":
        out.write_bytes(out.read_text("utf-8").encode("cp1252"))
    else:
        more = b"\ntotal,,,0.9\n" if edit == "line" else b",a note\n"
        out.write_bytes(out.read_bytes().rstrip() + more)
    content = out.read_bytes()
    with pytest.raises(DikiError, match="left as it is"):
        bank.predict(photos, out=out)
    assert out.read_bytes() == content


def test_relative_paths_are_not_taken_for_those_of_another_folder(bank, photos, monkeypatch):
    monkeypatch.chdir(photos / "blue")
    bank.predict(".", out=(out := photos.parent / "scores.csv"))
    monkeypatch.chdir(photos / "teal")
    with pytest.raises(DikiError, match="another folder"):
        bank.predict(".", out=out)


def test_a_mistyped_path_leaves_no_lasting_error_and_earlier_rows_are_sorted(
    cli, bank, data, tmp_path
):
    words = ["predict", bank.path, data / "cold/test", "--out", tmp_path / "scores.csv"]
    assert cli(*words, "nowhere").code == 1
    assert cli(*words, "--sort-into", tmp_path / "sorted").code == 0
    assert len(read(tmp_path / "scores.csv")) == len([*tmp_path.glob("sorted/*/*")]) == 15


def test_images_without_a_path_cannot_be_gone_on_with(bank, tmp_path):
    bank.predict(tiny.images("cold"), out=tmp_path / "scores.csv")
    with pytest.raises(DikiError, match="had no path"):
        bank.predict(tiny.images("warm"), out=tmp_path / "scores.csv")


def test_two_runs_never_write_one_file(bank, photos):
    next(first := bank.iter_predict(photos, out=photos.parent / "scores.csv"))
    with pytest.raises(DikiError, match="Another run"):
        bank.predict(photos, out=photos.parent / "scores.csv")
    assert len([*first]) == 24 and len(read(photos.parent / "scores.csv")) == 25


@SUFFIXES
def test_tags_and_regions_are_written_and_counted_again(empty_bank, tmp_path, suffix):
    photos = tiny.write_folders(tmp_path / "photos", tiny.parts())
    empty_bank.learn(photos, task="parts", method="ridge", good="good")
    tagged = [(image, [name, "part"]) for image, name in tiny.parts()] + tiny.pairs("cold", 4)
    empty_bank.learn(tagged, task="tags", method="ridge", multi_label=True)
    for task, column in (("parts", "region"), ("tags", "labels")):
        summaries, out = [], tmp_path / f"{task}.{suffix}"
        for _ in range(2):
            [*(stream := empty_bank.iter_predict(photos, task=task, out=out, min_accuracy=0.5))]
            summaries.append(stream.summary().tasks)
        assert summaries[0] == summaries[1] and read(out)[[column, "accepted"]].notna().all(
            axis=None
        )


def test_many_answers_end_with_their_counts_and_a_word_of_drift(cli, bank, tmp_path):
    usual = tiny.write_folders(tmp_path / "usual", tiny.pairs("cold", 20, seed=3))
    drifted = tiny.write_folders(tmp_path / "drifted", tiny.pairs("plants", 20))
    found = bank.predict([usual, drifted], task="cold")
    assert cli("predict", bank.path, next(usual.glob("*/*"))).err == ""
    assert "Warning" not in cli("predict", bank.path, usual, "--task", "cold").err
    said = cli("predict", bank.path, usual, drifted, "--task", "cold", "--precision", "fp32").err
    assert f"'blue' {sum(it.familiar and it.label == 'blue' for it in found)}," in said
    assert f"{sum(it.novelty > 1 for it in found)}.0%, against 5.0% expected" in said
    assert "Warning: More images are unusual to 'cold'" in said


def test_a_stream_that_is_dropped_lets_go_of_its_file(bank, photos):
    out = photos.parent / "scores.csv"
    for _ in bank.iter_predict(photos, out=out):
        break
    assert len(bank.predict(photos, out=out)) == len(read(out)) == 25
