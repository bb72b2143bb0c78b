"""Whether a change helped: the check of an update's labels, and two versions side by side."""

import pytest
import tiny

from diki import DikiError

NEXT = {"blue": "teal", "teal": "navy", "navy": "blue"}
BATCH = tiny.pairs("cold", 12, seed=2)
SPOILED = [(image, NEXT[name] if at % 3 else name) for at, (image, name) in enumerate(BATCH)]


def test_an_update_counts_the_labels_that_the_task_disagreed_with(cli, bank, tmp_path):
    run = cli("update", bank.path, "cold", tiny.write_folders(tmp_path / "new", SPOILED))
    assert "disagreed with 24 of 36 new labels" in run.out and "Accuracy before: 100.0%" in run.out
    assert "diki undo" in run.err and bank.history("cold")[0].accuracy < 0.8


@pytest.mark.parametrize("task", ["cold", "warm"])
def test_right_labels_new_classes_and_new_names_raise_no_doubt(bank, task):
    old = next(iter(tiny.DOMAINS[task]))
    given = tiny.pairs(task, 4, seed=2) + tiny.pairs("plants", 4)
    report = bank.update(task, given, rename={old: "other"})
    assert (report.compared, report.disagreed, report.previous_accuracy) == (12, 0, 1)
    assert not any("disagreed" in each for each in report.warnings)


def test_corrections_are_counted_but_not_warned_of(bank):
    report = bank.update("cold", [(image, "teal") for image, _ in tiny.pairs("cold")[:6]])
    assert (report.compared, report.disagreed) == (6, 6)
    assert not any("disagreed" in each for each in report.warnings)


def test_tags_are_compared_as_a_set(empty_bank):
    tagged = [(image, [name, "cold"]) for image, name in tiny.pairs("cold")]
    tagged += [(image, [name]) for image, name in tiny.pairs("plants")]
    empty_bank.learn(tagged, task="t", method="ridge", multi_label=True)
    given = [(image, [name, "cold"][: 1 + at % 2]) for at, (image, name) in enumerate(BATCH[:8])]
    report = empty_bank.update("t", given)
    assert (report.compared, report.disagreed) == (8, 4)


def test_a_defect_among_new_good_frames_is_a_disagreement(empty_bank):
    empty_bank.learn(tiny.parts(kinds=()), task="t", method="ridge")
    report = empty_bank.update("t", [(tiny.part(seed, "paint"), "good") for seed in range(50, 54)])
    assert (report.compared, report.disagreed) == (4, 4)


def swap_two_classes(bank):
    return bank.update("cold", rename={"blue": "teal", "teal": "blue"})


@pytest.mark.parametrize("task", [["--task", "cold"], []])
def test_against_lists_what_was_broken_and_tests_it(cli, bank, data, task):
    old = swap_two_classes(bank).previous_version
    found = cli("evaluate", bank.path, data / "cold", *task, "--against", old, "--json").json
    found = found["comparison"]
    assert (found["images"], found["against_accuracy"], found["mended"]) == (15, 1, [])
    assert {(it["label"], it["before"], it["after"]) for it in found["broken"]} == {
        ("blue", "blue", "teal"),
        ("teal", "teal", "blue"),
    }
    assert (found["p_value"], found["significant"]) == (pytest.approx(2 / 2**10), True)


def test_the_way_back_mends_them(cli, bank, data, tmp_path):
    bad = swap_two_classes(bank).version
    bank.undo("cold")
    page = tmp_path / "r.html"
    run = cli("evaluate", bank.path, data / "cold", "--against", bad, "--report", page)
    assert "10 mended and 0 broken" in run.out and "better, by more than noise" in run.out
    assert "mends 10 and breaks 0" in page.read_text("utf-8")


def test_the_images_of_one_group_are_one_piece_of_evidence(bank):
    old = swap_two_classes(bank).previous_version
    test = [(image, name, f"sheet {name}") for image, name in tiny.pairs("cold", 5, seed=1)]
    found = bank.evaluate(test, against=old).comparison
    assert (len(found.broken), found.p_value, found.significant) == (10, 0.5, False)


def test_images_of_a_class_that_one_version_lacks_are_left_out(bank):
    old = bank.update("cold", tiny.pairs("plants")).previous_version
    test = tiny.pairs("cold", 5, seed=1) + tiny.pairs("plants", 5, seed=1)
    found = bank.evaluate(test, task="cold", against=old)
    assert (found.images, found.comparison.images, found.comparison.p_value) == (25, 15, 1)
    assert any("leaves out 10 images" in each for each in found.warnings)


@pytest.mark.parametrize("task", ["cold", None])
def test_an_unknown_version_is_refused(bank, data, task):
    with pytest.raises(DikiError, match="does not name"):
        bank.evaluate(data / "cold", task=task, against="v0123456789ab")
