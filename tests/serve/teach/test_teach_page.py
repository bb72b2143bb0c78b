"""Each flow of the teaching page, in a browser."""

import re

import pytest
import tiny
from playwright.sync_api import expect
from serving import Teacher, eventually, served

pytestmark = pytest.mark.slow
WARM, COLD = tiny.images("warm", 2), tiny.images("cold", 4)
COLOURS = sorted(tiny.DOMAINS["warm"])
EVEN = dict.fromkeys(COLOURS, 8)
OTHER = next(name for name in COLOURS if name != "red")
MARKUP = "<img src=x onerror=alert(1)>"
NAMES = "#view h2, #view .chip, figcaption"
CUT_OFF = """all => all.filter(it => it.scrollWidth > it.clientWidth + 1
  || it.getBoundingClientRect().right > 360).map(it => it.textContent)"""


def comes_to(tab, teacher, **changes):
    """The summary shows these counts, and the server has them."""
    counts = {name: count for name, count in (EVEN | changes).items() if count is not None}
    rows = [re.compile(f"^{re.escape(name)}{counts[name]}") for name in sorted(counts)]
    expect(tab("#summary tbody tr")).to_have_text(rows)
    assert teacher.counts() == counts


def key_of(teacher, name):
    return next(str(it["key"]) for it in teacher.get()["classes"] if it["name"] == name)


def open_class(tab, name):
    tab(".heading a", name).click()
    expect(tab(".grid")).to_be_focused()


def test_a_task_is_made_from_nothing(empty_bank, open_tab, data):
    with served(empty_bank, "sesame", teach=True) as client:
        tab = open_tab(client)
        tab("#token").fill("sesame")
        tab.keys("Enter")
        tab.page.get_by_label("Task name").fill("a/b")
        tab.keys("Enter")
        expect(tab("form .bad")).to_contain_text("cannot name a task")
        tab.page.get_by_label("Task name").fill("my task #1")
        tab.keys("Enter")
        expect(tab.page.get_by_label("New class")).to_be_focused()
        tab.page.keyboard.type(f"{MARKUP}\n")
        tab.drop(tab("section.card", MARKUP), tab.saved(COLD[:4]))
        expect(tab("section.card", MARKUP)).to_contain_text("4 pictures")
        expect(tab(".covers img").first).to_have_js_property("naturalWidth", 40)

        tab.drop_folder(data / "warm/train")
        expect(tab("#summary tbody th")).to_have_text([MARKUP, *COLOURS])
        expect(tab(".method")).to_contain_text(f"{4 + 10 * len(COLOURS)} pictures")
        expect(tab(".interval")).to_have_text(re.compile(r"likely \d+% to 100%"))
        expect(tab(".advice a").first).to_contain_text(f"Add pictures of “{MARKUP}”")
        assert empty_bank.predict(WARM[0])[0].label == "red"


def test_pictures_come_from_a_dialog_a_folder_and_the_camera(tab, teacher):
    card = tab("section[aria-label=red]")
    tab.choose(card.get_by_text("Add photos"), tab.saved(WARM[:2]))
    comes_to(tab, teacher, red=10)
    folder = tab.saved(COLD[:3])[0].parent
    (folder / ".DS_Store").write_text("litter")
    tab.choose(card.get_by_text("Folder"), folder)
    comes_to(tab, teacher, red=13)
    card.get_by_text("Camera").click()
    expect(tab("dialog")).to_contain_text("between pictures")
    tab.keys("Space", "Escape")
    comes_to(tab, teacher, red=14)
    tab.drop(tab(".dropzone"), tab.saved(COLD[3:5]))
    tab.page.get_by_role("combobox", name="Class").fill("ice")
    tab.keys("Enter")
    comes_to(tab, teacher, red=14, ice=2)
    expect(tab(".failures")).to_have_count(0)


def test_every_failed_upload_is_named_and_the_others_wait_for_the_server(bank, open_tab, tmp_path):
    for name in ("a.png", "b.jpg"):
        (tmp_path / name).write_bytes(b"no")
    with served(bank, teach=True) as client:
        tab = open_tab(client, "#task=cold&view=inbox")
        tab.drop(tab(".dropzone"), [tmp_path / "a.png", *tab.saved(WARM[:1]), tmp_path / "b.jpg"])
        expect(tab(".failures li")).to_contain_text(["a.png: not an image", "b.jpg: not an image"])
        expect(tab(".tile")).to_have_count(1)
        tab.button("Dismiss").click()
    expect(tab("#problem")).to_contain_text("The server does not answer")
    tab.drop(tab(".grid"), tab.saved(tiny.images("plants", 10)))
    expect(tab("#activity")).to_contain_text("20 pictures left")
    with served(bank, teach=True, port=client.base_url.port):
        expect(tab("#problem")).to_be_hidden()
        expect(tab("#tabs a", "Inbox")).to_contain_text("21")


def test_an_upload_shows_how_many_are_left(tab, teacher):
    tab.hold(r"pictures\?wait")
    tab.drop(tab("section[aria-label=red]"), tab.saved(COLD[:3]))
    expect(tab("#activity")).to_contain_text("3 pictures left")


def test_one_click_corrects_an_answer(tab, teacher):
    tab.show("Try")
    tab.drop(tab(".dropzone"), tab.saved(COLD[:1]))
    expect(tab(".label")).to_have_text("Unknown")
    expect(tab(".novelty")).to_contain_text("Unlike the examples")
    expect(tab(".map")).to_have_js_property("naturalWidth", 32)
    expect(tab(".neighbours img")).to_have_count(4)
    wrong = next(name for name in COLOURS if name != teacher.answer(COLD[0])["label"])
    tab.button(wrong).click()
    expect(tab(".correction [aria-pressed=true]")).to_have_text(wrong)
    expect(tab(".answer > .stack > :first-child")).to_contain_text(wrong)
    comes_to(tab, teacher, **{wrong: 9})
    tab.keys("Control+z")
    expect(tab(".correction [aria-pressed=true]")).to_have_count(0)
    comes_to(tab, teacher)


def test_the_inbox_is_reviewed_by_keyboard(tab, teacher):
    teacher.add([image for image, label in tiny.pairs("warm", 7, seed=9) if label == "red"])
    order = [each["id"] for each in teacher.get("/inbox")["pictures"]]
    tab.show("Inbox")
    expect(tab(".guess")).to_have_text(["red"] * 7)
    expect(tab(".grid")).to_be_focused()
    tab.keys("Enter", "Shift+ArrowRight", key_of(teacher, OTHER))
    tab.keys("Space", "Delete", "l")
    tab.page.keyboard.type("ruby\n")
    comes_to(tab, teacher, red=9, ruby=1, **{OTHER: 10})
    assert order[0] in teacher.ids("red") and set(order[1:3]) < set(teacher.ids(OTHER))
    assert teacher.ids("ruby") == [order[4]]
    tab.keys("Control+a", "Enter")
    comes_to(tab, teacher, red=11, ruby=1, **{OTHER: 10})
    expect(tab(".dropzone")).to_be_visible()
    tab.keys("Control+z")
    expect(tab(".tile")).to_have_count(2)


def test_a_round_of_guesses_is_accepted_at_once_and_the_rest_sorted_again(tab, teacher):
    teacher.add(tiny.images("warm", 12, seed=9) + COLD[:1])
    tab.show("Inbox")
    expect(tab(".grid")).to_be_focused()
    tab.keys("a")
    expect(tab(".selection")).to_have_text("20 selected")
    expect(tab(".tile[aria-selected=true] .warn")).to_have_count(0)
    with tab.page.expect_request("**/inbox"):
        tab.keys("Enter")
    assert eventually(lambda: sum(teacher.counts().values()) == sum(EVEN.values()) + 20)


def test_a_group_of_strangers_is_named_as_a_class(tab, teacher):
    teacher.add(tiny.images("cold", 5))
    tab.show("Inbox")
    expect(tab(".group")).to_have_count(len(tiny.DOMAINS["cold"]))
    tab(".group").first.click()
    tab(".tile").last.click()
    tab.page.get_by_label("Name of the group").fill("ice")
    tab.keys("Enter")
    comes_to(tab, teacher, ice=4)


def test_suspects_are_changed_kept_or_deleted(tab, teacher):
    for (colour, rgb), wrong in zip(tiny.DOMAINS["cold"].items(), COLOURS, strict=True):
        teacher.add([tiny.picture(rgb, seed) for seed in range(8)], colour)
        teacher.move(teacher.ids(colour)[:1], colour, wrong)
    tab.show("Check")
    expect(tab(".suspect")).to_have_count(len(COLOURS))
    expect(tab(".suspect").first.locator(".neighbours img")).to_have_count(4)
    kept = tab(".suspect", f"Labelled {COLOURS[0]}")
    tab.double_click(kept.get_by_text("Keep"))
    tab(".suspect", f"Labelled {COLOURS[1]}").get_by_text("Delete").click()
    tab.keys("Control+z")
    tab(".suspect", f"Labelled {COLOURS[1]}").get_by_text("Change to").click()
    tab(".suspect", f"Labelled {COLOURS[2]}").get_by_text("Delete").click()
    expect(tab("#view")).to_contain_text("No label is at odds")
    comes_to(tab, teacher, **{COLOURS[0]: 9}, blue=7, teal=8, navy=7)


def test_a_class_is_relabelled_renamed_merged_and_deleted_with_undo(tab, teacher):
    open_class(tab, "red")
    tab.keys("Space", "End", "Space", "i")
    comes_to(tab, teacher, red=6)
    tab(".toast button", "Undo").click()
    expect(tab(".tile")).to_have_count(8)
    tab.double_click(tab(".tile").first)
    expect(tab("dialog img")).to_have_js_property("naturalWidth", 40)
    tab.keys("Escape")

    tab.button("Rename").click()
    tab.page.keyboard.type("ruby\n")
    comes_to(tab, teacher, red=None, ruby=8)
    open_class(tab, "ruby")
    tab.button("Merge").click()
    tab.page.get_by_role("option", name=OTHER).click()
    comes_to(tab, teacher, red=None, **{OTHER: 16})
    open_class(tab, OTHER)
    tab.button("Delete class").click()
    tab("dialog button", "Delete").click()
    comes_to(tab, teacher, red=None, **{OTHER: None})
    expect(tab(".class-cards")).to_be_visible()
    for change in ({"red": None, OTHER: 16}, {"red": None, "ruby": 8}, {}):
        tab("#undo").click()
        comes_to(tab, teacher, **change)


def test_a_deletion_for_good_is_asked_about_and_undo_does_not_reach_past_it(
    tab, teacher, monkeypatch
):
    monkeypatch.setattr("diki.serve.teach.history.HELD_BYTES", 1)
    open_class(tab, "red")
    tab.keys("i", "Space", "Delete")
    tab.button("Cancel").click()
    expect(tab(".tile")).to_have_count(7)
    tab(".tile").first.click()
    tab.keys("Delete")
    tab.button("Delete for good").click()
    comes_to(tab, teacher, red=6)
    tab.keys("Control+z")
    expect(tab(".toast")).to_contain_text("cannot be undone")
    comes_to(tab, teacher, red=6)


def test_two_tabs_see_each_other_and_undo_only_their_own(tab, teacher, client, open_tab):
    other = open_tab(client, "#task=mine")
    tab.drop(tab("section[aria-label=red]"), tab.saved(WARM[:1]))
    comes_to(other, teacher, red=9)
    other.drop(other("section[aria-label=red]"), other.saved(COLD[:2]))
    comes_to(tab, teacher, red=11)
    tab.keys("Control+z")
    comes_to(other, teacher, red=10)
    tab("#history").click()
    tab(".history li", "2 pictures").get_by_text("Undo").click()
    comes_to(other, teacher)

    other.show("Ship")
    other.button("Delete this task").click()
    other.button("Delete for good").click()
    expect(tab("#welcome")).to_contain_text("“mine” is gone")
    expect(other("#task")).to_have_value("cold")


def test_a_branch_is_cancelled_and_trained_and_shows_among_the_versions(
    tab, teacher, bank, held_training
):
    tab.show("Ship")
    expect(tab("#view")).to_contain_text("Training would not pay")
    tab.button("Train").click()
    expect(tab("#view")).to_contain_text("Step 3 of 4")
    tab.button("Cancel").click()
    expect(tab("#view")).to_contain_text("Cancelled")
    held_training.set()
    tab.button("Train").click()
    expect(tab("#view")).to_contain_text("The branch took the accuracy from")
    teacher.add(COLD[:1], "red")
    expect(tab("#view")).to_contain_text("The branch takes the accuracy from")
    expect(tab(".versions li").first).to_contain_text(f"{bank.history('mine')[0].version}in use")
    expect(tab(".versions li").nth(1)).to_contain_text("Training: helped")


def test_the_task_is_downloaded_in_each_form(tab):
    if tab.is_firefox:
        pytest.skip("Firefox's driver reports no download of a blob")
    tab.show("Ship")
    for text, name in {
        "File for sharing": "mine-shared.safetensors",
        "Task file": "mine.safetensors",
        "Small ONNX model": "mine-int8.onnx",
    }.items():
        with tab.page.expect_download(timeout=120_000) as download:
            tab.button(text).click()
        assert download.value.suggested_filename == name
        assert b"classes" in download.value.path().read_bytes()


def test_a_class_is_marked_as_good_and_try_then_draws_the_defect(client, open_tab):
    Teacher.of_new(client, "part", tiny.parts(kinds=()))
    tab = open_tab(client, "#task=part")
    open_class(tab, "good")
    tab.button("Mark as good").click()
    tab.button("Mark it").click()
    expect(tab("h2 .good")).to_be_visible()
    tab.show("Try")
    tab.drop(tab(".dropzone"), tab.saved([tiny.part(1, "dent")]))
    expect(tab(".label")).to_have_text("Defect")
    expect(tab(".map")).to_have_js_property("naturalWidth", 88)
    tab.keys("Control+z")
    expect(tab(".map")).to_have_js_property("naturalWidth", 32)


def test_nested_folders_take_the_outer_name_and_a_former_name_makes_a_class(tab, teacher, tmp_path):
    teacher.post("/classes/rename", name="red", to="ruby")
    for folder, image in zip(("red", "red/dark", "ice/2024"), COLD, strict=False):
        tiny.write_folders(tmp_path / "set", [(image, folder)])
    tab.drop_folder(tmp_path / "set")
    comes_to(tab, teacher, red=2, ruby=8, ice=1)


def test_a_stray_file_does_not_hold_up_the_folders_beside_it(tab, teacher, tmp_path):
    if tab.is_firefox:
        pytest.skip("Firefox's driver cannot drop a folder")
    (tmp_path / "README.txt").write_text("notes")
    tiny.write_folders(tmp_path, [(COLD[0], "ice")])
    tab.drop(tab(".dropzone"), [tmp_path / "ice", tmp_path / "README.txt"])
    comes_to(tab, teacher, ice=1)
    expect(tab(".failures")).to_contain_text("README.txt")


def test_folders_in_doubt_are_asked_about(tab, teacher, tmp_path):
    folders = [f"site{n}/{label}" for n in (1, 2) for label in ("ice", "snow")]
    tab.drop_folder(tiny.write_folders(tmp_path / "set", zip(COLD, folders, strict=False)))
    tab(".reading", "4 pictures of “ice”, “snow”").click()
    comes_to(tab, teacher, ice=2, snow=2)


def test_a_task_without_pictures_is_shown_and_one_of_tags_can_only_be_tried(client, bank, open_tab):
    bank.learn(tiny.pairs("warm", 4), task="bare", method="ridge")
    bank.learn(tiny.pairs("warm", 4), task="tags", multi_label=True)
    tab = open_tab(client, "#task=bare&view=class&label=red")
    expect(tab(".tile", "No picture kept")).to_have_count(4)
    tab.page.select_option("#task", "tags")
    expect(tab("#tabs a")).to_have_text(["Try", "Ship"])
    expect(tab("#notices")).to_contain_text("several tags")


def test_a_long_grid_holds_only_the_pictures_in_view(client, bank, open_tab):
    bank.learn(tiny.pairs("plants", 300), task="many", method="ridge")
    tab = open_tab(client, "#task=many&view=class&label=moss")
    expect(tab(".grid")).to_be_focused()
    tab.keys("End")
    expect(tab(".tile[aria-posinset='300']")).to_be_in_viewport()
    assert tab(".tile").count() < 100
    tab.keys("Control+a", "i")
    eventually(lambda: tab.page.title() and Teacher(client, "many").get()["inbox"] == 300)


def test_every_view_fits_a_phone_in_the_dark(teacher, client, open_tab, pytestconfig):
    teacher.add(COLD, "a very long name " * 6)
    teacher.add(tiny.images("plants", 5))
    teacher.move(teacher.ids("red")[:1], "red", OTHER)
    options = {"color_scheme": "dark", "is_mobile": True, "has_touch": True}
    options = {} if pytestconfig.getoption("firefox") else options  # it can pretend none of these
    tab = open_tab(client, "#task=mine", viewport={"width": 360, "height": 740}, **options)
    spills = "it => it.scrollWidth > Math.min(it.clientWidth, 360)"
    views = {"Classes": ".covers", "Inbox": ".group", "Check": ".suspect", "Ship": ".offer"}
    for view, content in views.items():
        tab.show(view)
        expect(tab(content).first).to_be_visible()
        expect(tab(".accuracy")).to_be_in_viewport()
        assert not any(tab(part).evaluate(spills) for part in ("html", "#workspace > main")), view
        assert tab(NAMES).evaluate_all(CUT_OFF) == [], view
    if options:
        expect(tab("body")).to_have_css("background-color", "rgb(18, 21, 26)")
