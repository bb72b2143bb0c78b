"""Protocols, metrics, and result files."""

import json
import math
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import diki
from diki.backbone import encoder
from diki.bench import cache
from diki.bench.cache import set_key
from diki.bench.methods.bank.banked import StudySettings
from diki.bench.metrics import summarise
from diki.bench.protocol import built_in_protocols, load_protocol
from diki.bench.registry import METHODS, choose
from diki.data.sources import read_labelled
from diki.model import ridge


def test_the_metrics_of_a_matrix_worked_out_on_paper():
    found = summarise([[90, 40, 10], [80, 70, 30], [60, 75, 100]])
    assert found["transfer"] == (40 + (10 + 30) / 2) / 2
    assert found["avg"] == pytest.approx(555 / 9)
    assert found["last"] == pytest.approx(235 / 3)
    assert found["forgetting"] == (30 + 0) / 2


@pytest.mark.parametrize("name", built_in_protocols())
def test_a_built_in_protocol_has_settings_that_its_methods_take(name):
    protocol = load_protocol(name)
    for choice in map(choose, METHODS):
        assert isinstance(choice.options(protocol), choice.kind.Options)


def test_the_papers_orders():
    def order(name):
        return " ".join(task.name for task in load_protocol(name).tasks)

    assert order("mtil") == (
        "aircraft caltech101 cifar100 dtd eurosat flowers food mnist pets cars sun397"
    )
    assert order("mtil-2") == (
        "cars food mnist pets flowers sun397 aircraft caltech101 dtd eurosat cifar100"
    )
    assert load_protocol("x-tail").backbone == "openai/clip-vit-base-patch16"


def test_list_names_protocols_methods_and_studies(cli):
    listed = {line.split()[0] for line in cli("bench", "list").out.splitlines() if line}
    assert {"mtil", "micro", "zscl-star", "s-prompts", "ablation", "cil"} <= listed


def test_a_run_writes_the_documented_file(bench_cli, protocol, tmp_path):
    run = bench_cli("run", protocol, "--method", "diki", "--variant", "shrunk", "--seed", 3)
    assert run.code == 0 and "diki-shrunk" in run.out
    result = json.loads((tmp_path / "out/toy/diki-shrunk/seed-3.json").read_text())
    assert [result[key] for key in ("protocol", "method", "variant")] == ["toy", "diki", "shrunk"]
    assert result["tasks"] == ["cold", "warm"]
    assert result["transfer"] == result["matrix"][0][1]
    assert result["trainable_parameters"] == 2 * 2 * 3 * 2 * 8 * 32
    assert {"splits", "templates", "seed", "precision"} <= result["settings"].keys()
    assert result["seconds"] > 0 and result["hardware"]["device"]


def test_a_finished_run_is_not_passed_off_as_one_with_other_settings(bench_cli, protocol):
    assert bench_cli("run", protocol, "--method", "rail").code == 0
    protocol.write_text("shots = 4" + protocol.read_text())
    assert "other data or settings" in bench_cli("run", protocol, "--method", "rail").err


def test_frozen_methods_encode_no_image_twice_in_the_same_way(new_bench, monkeypatch):
    encoded = Counter()
    frozen_pass, adapted_passes = encoder.frozen_pass, encoder.adapted_passes

    def frozen(tower, pixels, parts):
        encoded["frozen"] += len(pixels)
        return frozen_pass(tower, pixels, parts)

    def adapted(tower, pixels, requests):
        encoded["adapted"] += len(requests)
        return adapted_passes(tower, pixels, requests)

    monkeypatch.setattr(encoder, "frozen_pass", frozen)
    monkeypatch.setattr(encoder, "adapted_passes", adapted)
    bench = new_bench()
    for name in ("zero-shot", "rail", "ridge", "diki-plus", "diki-plus-no-lookup"):
        bench.run(choose(name))
    assert encoded["frozen"] == 2 * (30 + 15)
    assert 2 * 30 < encoded["adapted"] <= 2 * (30 + 15)


def test_a_run_is_charged_for_the_work_that_it_reuses(new_bench, monkeypatch):
    write, entries = cache.Cache.write, []

    def as_if_it_took_an_hour(self, key, content, seconds):
        assert seconds > 0
        entries.append(key)
        write(self, key, content, 3600)

    monkeypatch.setattr(cache.Cache, "write", as_if_it_took_an_hour)
    first = new_bench().run(choose("rail"))
    made = len(entries)
    second = new_bench().run(choose("rail"), 1)
    assert first["reused_seconds"] == 0
    assert second["seconds"] >= second["reused_seconds"] == 3600 * made > 0


def test_after_an_edit_of_diki_no_result_of_the_old_code_is_reported(new_bench, monkeypatch):
    before = new_bench().run(choose("ridge"))
    monkeypatch.setattr(
        ridge, "_worth_of_names", lambda *_: 1e3
    )  # as zero-shot, whatever it learns
    monkeypatch.setattr(ridge, "_NAME_WEIGHT", 1e3)
    assert new_bench().run(choose("ridge")) == before
    monkeypatch.setattr(cache, "_own_code_key", lambda root: "edited")
    assert new_bench().run(choose("ridge"))["last"] < before["last"]


def test_the_code_key_follows_the_source_that_can_change_a_result(tmp_path):
    def key(edited):
        root = shutil.copytree(Path(diki.__file__).parent, tmp_path / edited)
        with (root / edited).open("a") as file:
            file.write("EDITED = True")
        return cache._own_code_key(root)

    assert key("cli/demo.py") == cache._own_code_key(Path(diki.__file__).parent)
    assert key("model/ridge.py") != cache._own_code_key(Path(diki.__file__).parent)


def test_sets_that_differ_only_in_their_pixels_share_no_cache(tmp_path):
    for split, colour in (("train", "red"), ("test", "blue")):
        (tmp_path / split / "a").mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / split / "a/0.bmp")
    assert set_key(read_labelled(tmp_path, "train")) != set_key(read_labelled(tmp_path, "test"))


def test_an_out_that_cannot_be_written_is_named(bench_cli, protocol, tmp_path):
    (tmp_path / "out").touch()
    run = bench_cli("run", protocol, "--method", "rail")
    assert run.code == 1 and f"Cannot write {tmp_path / 'out'}" in run.err


def test_validation_never_reads_the_test_images(new_bench):
    for task in new_bench(validate=True).tasks:
        assert {path.parts[-3] for path in task.test.images} == {"train"}
        assert not set(task.test.images) & set(task.train.images)


def test_with_all_labels_as_candidates_zero_shot_has_it_harder(new_bench, protocol):
    own = new_bench().run(choose("zero-shot"))
    protocol.write_text('candidates = "all"' + protocol.read_text())
    assert new_bench("all").run(choose("zero-shot"))["last"] < own["last"]
    assert new_bench("all").run(choose("diki-plus"))["last"] > 90


def test_the_manuals_method_plugs_in(bench_cli, protocol, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/benchmark.md").read_text()
    (tmp_path / "nearest.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    assert bench_cli("run", protocol, "--method", "nearest:NearestMean").code == 0
    assert json.loads((tmp_path / "out/toy/nearestmean/seed-0.json").read_text())["last"] > 90
    assert "other code" not in bench_cli("run", protocol, "--method", "nearest:NearestMean").err
    (tmp_path / "nearest.py").write_text("# edited")
    assert "other code" in bench_cli("run", protocol, "--method", "nearest:NearestMean").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--method", "ewc"], "no method 'ewc'"),
        (["--method", "diki-large"], "no variant 'large'"),
        (["--method", "json:JSONDecoder"], "is not a method"),
        (["--method", "rail", "--set", "epochs=2"], "no setting 'epochs'"),
        (["--method", "diki", "--set", "epochs=many"], "epochs must be"),
        (["--method", "zscl", "--set", "reference_images=nowhere"], "needs reference images"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(bench_cli, protocol, words, message):
    run = bench_cli("run", protocol, *words)
    assert run.code == 2 and message in run.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks = [", "not valid TOML"),
        ('shot = 3\ntasks = [{ name = "a", data = "warm" }]', "no setting 'shot'"),
        ('tasks = [{ name = "a" }]', "exactly one of"),
    ],
)
def test_a_faulty_protocol_says_what_is_wrong(bench_cli, protocol, text, message):
    protocol.write_text(text)
    assert message in bench_cli("run", protocol, "--method", "ridge").err


def test_mtil_runs_input_tokens_at_the_rate_that_the_sweep_chose():
    rates = {
        n: choose(n).options(load_protocol("mtil")).learning_rate for n in ("l2p", "s-prompts")
    }
    assert rates == {"l2p": 0.001, "s-prompts": 0.001}


def test_the_benchmarks_diki_has_the_authors_settings_and_gate(new_bench):
    options = choose("diki").options(load_protocol("mtil"))
    settings = StudySettings.of("diki", learning_rate=options.learning_rate)
    assert (options.learning_rate, options.images_per_step) == (5, 128)
    assert (settings.epochs, settings.longest_step) == (10, math.inf)
    bench = new_bench()
    assert bench.run(choose("diki"))["matrix"] == bench.run(choose("zero-shot"))["matrix"]
    assert bench.run(choose("diki-auto"))["last"] > bench.run(choose("zero-shot"))["last"] + 15


@pytest.mark.parametrize("method", ["zero-shot", "rail", "ridge"])
def test_equal_names_in_two_tasks_can_stay_two_classes(new_bench, protocol, method):
    renamed = 'data = "warm", rename = { red = "blue" } }'
    text = 'candidates = "all"' + protocol.read_text().replace('data = "warm" }', renamed)
    protocol.write_text("share_classes = false\n" + text)
    bench = new_bench()
    assert "blue (warm)" in bench.tasks[1].test.classes
    assert "a photo of a blue." in bench.tasks[1].train.prompts("a photo of a {}.")
    test = bench.tasks[1].test
    second = test.classes.index("blue (warm)")
    rows = [row for row, target in enumerate(test.targets) if target == second]
    bench.tasks[1] = replace(bench.tasks[1], test=test.take(rows))
    accuracy = bench.run(choose(method))["matrix"][-1][1]
    assert accuracy == (0 if method == "zero-shot" else 100)  # a tie goes to the first class
