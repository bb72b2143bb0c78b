"""The page of a server that only reads, and the evaluation's, in a browser."""

import pytest
import tiny
from playwright.sync_api import expect
from serving import served

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)><b>red"
RED, PLANT = tiny.images("warm")[0], tiny.images("plants")[0]


@pytest.fixture
def tab(bank, open_tab):
    with served(bank) as client:
        yield open_tab(client)


def test_dropped_pictures_get_answers_and_maps_that_survive_a_drag(tab):
    tab.drop(tab(".dropzone"), tab.saved([RED, PLANT]))
    expect(tab(".label")).to_have_text(["red", "Unknown"])
    expect(tab(".map").first).to_have_js_property("naturalWidth", 32)
    for selector in (".picture", ".label", "header a"):
        box = tab(selector).first.bounding_box()
        tab.page.mouse.move(box["x"] + 9, box["y"] + 9)
        tab.page.mouse.down()
        tab.page.mouse.move(box["x"] + 21, box["y"] + 40, steps=4)
        tab.page.mouse.up()
    tab.page.select_option("#task", "cold")
    expect(tab(".detail", "task cold")).to_have_count(2)


def test_a_defects_map_is_drawn_over_the_whole_frame(tab, bank):
    bank.learn(tiny.parts(kinds=()), task="part")
    tab.drop(tab(".dropzone"), tab.saved([tiny.part(1, "dent")]))
    expect(tab("figcaption", "The strangest place")).to_be_visible()
    expect(tab(".map")).to_have_js_property("naturalWidth", 88)
    box = tab(".map").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(88 / 48, rel=0.05)


def test_a_wrong_token_is_told_from_none(bank, open_tab):
    with served(bank, "sésame") as client:
        tab = open_tab(client)
        expect(tab("#token-problem")).to_contain_text("Type its token into this field")
        tab.choose(tab("#choose"), tab.saved([RED]))
        tab("#token").fill("barley")
        tab("#token").press("Enter")
        expect(tab("#token-problem")).to_contain_text("That token is wrong")
        tab("#token").fill("sésame")
        tab("#token").press("Enter")
        expect(tab(".label")).to_have_text(["red"])
        expect(tab("#token-form")).to_be_hidden()


def test_each_failure_keeps_its_card_and_can_be_tried_again(bank, open_tab, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"no")
    with served(bank) as client:
        tab = open_tab(client)
        tab.choose(tab("#choose"), [tmp_path / "bad.png"])
        expect(tab(".answer", "bad.png")).to_contain_text("not an image")
    tab.choose(tab("#choose"), tab.saved([RED, PLANT]))
    expect(tab(".error", "The server does not answer")).to_have_count(2)
    expect(tab("#results")).to_contain_text("3 failed")
    with served(bank, port=client.base_url.port):
        tab.button("Try again").first.click()
        expect(tab(".label")).to_have_text(["red"])


def test_it_counts_what_is_left(tab):
    release = tab.hold("explain")
    tab.choose(tab("#choose"), tab.saved([RED, PLANT, RED]))
    expect(tab(".left")).to_have_text("3 pictures left")
    release()
    expect(tab(".left")).to_have_text("")


def test_labels_count_as_they_are_typed_and_stay_text(tab):
    tab.choose(tab("#choose"), tab.saved([RED]))
    tab("#labels").fill("cat")
    expect(tab(".error")).to_contain_text("Type at least two")
    tab("#labels").fill('cat, dog,car\n"x, y"')
    expect(tab("#parsed .chip")).to_have_text(["cat", "dog", "car", "x, y"])
    expect(tab(".detail")).to_contain_text("words alone")
    tab("#labels").fill(f"{MARKUP}, {MARKUP}2")
    expect(tab(".label")).to_contain_text(MARKUP)
    expect(tab("#labels")).to_be_focused()
    assert tab("#results b, #parsed b").count() == 0


def test_back_returns_to_the_question_that_was_asked(tab):
    tab.page.add_init_script("window.onunload = () => {}")  # so that Back loads the page anew
    tab.page.reload()
    tab.page.select_option("#task", "cold")
    for labels, source in (("", "task cold"), ("cat, dog", "words alone")):
        tab("#labels").fill(labels)
        tab("header a", "Routes").click()
        expect(tab("#labels")).to_have_count(0)
        tab.page.go_back()
        expect(tab("#task")).to_have_value("cold")
        expect(tab("#task")).to_be_enabled(enabled=not labels)
        expect(tab("#parsed .chip")).to_have_count(2 if labels else 0)
        tab.choose(tab("#choose"), tab.saved([RED]))
        expect(tab(".detail").first).to_contain_text(source)


def test_a_removed_task_is_not_replaced_by_another(tab, bank):
    tab.page.select_option("#task", "cold")
    bank.remove("cold")
    tab.choose(tab("#choose"), tab.saved([RED]))
    expect(tab("#problem")).to_contain_text("“cold” has been removed")
    expect(tab(".error")).to_contain_text("no task 'cold'")


def test_the_confusion_matrix_has_another_colour_for_mistakes(browser, bank, tmp_path):
    other = next(name for name in tiny.DOMAINS["warm"] if name != "red")
    pairs = [*tiny.pairs("warm", 3, seed=1), (tiny.images("warm", seed=2)[0], other)]
    bank.evaluate(pairs, task="warm", report=tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    hue = "cell => getComputedStyle(cell).backgroundColor.split(',', 3).join()"
    right, wrong = (page.locator(".matrix td", has_text=count).first for count in "31")
    assert right.evaluate(hue) != wrong.evaluate(hue)
