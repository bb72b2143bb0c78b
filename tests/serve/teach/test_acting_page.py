"""The teaching page acts on what was in sight, undoes it whole, and hides no failure."""

import pytest
import tiny
from playwright.sync_api import expect
from serving import Teacher, eventually, served

pytestmark = pytest.mark.slow
COLD = tiny.images("cold", 12)
EVEN = dict.fromkeys(tiny.DOMAINS["warm"], 8)
SELECTED = "[aria-selected=true]"


@pytest.fixture
def inbox(tab, teacher):
    """A tab at an inbox of 60 pictures. The keys 1 to 3 are red, orange and pink."""
    teacher.add(tiny.images("warm", 20, seed=9))
    tab.show("Inbox")
    expect(tab(".guess").first).to_be_visible()
    expect(tab(".grid")).to_be_focused()
    return tab


def has(teacher, **changes):
    counts = {name: count for name, count in (EVEN | changes).items() if count is not None}
    eventually(lambda: teacher.counts() == counts)


def test_a_key_right_after_undo_labels_the_picture_that_came_back(inbox, teacher):
    inbox.keys("ArrowRight", "ArrowRight", "ArrowRight")
    order, meant, release = inbox.tiles(), inbox.framed(), inbox.hold("move|undo")
    inbox.keys("1", "Control+z")
    assert (inbox.framed(), inbox.tiles()) == (meant, order)
    inbox.keys("3")
    release()
    has(teacher, pink=9)
    assert meant in teacher.ids("pink") and inbox.framed() == order[4]


def test_the_frame_and_the_next_pictures_stay_when_the_order_is_renewed(inbox, teacher):
    release = inbox.hold("inbox")
    inbox.keys("ArrowRight", *["3"] * 20)
    has(teacher, pink=28)
    order, meant = inbox.tiles(), inbox.framed()
    release()
    eventually(lambda: inbox.tiles() != order)
    assert (inbox.framed(), inbox.tiles()[:9]) == (meant, order[:9])
    inbox.keys("2")
    eventually(lambda: meant in teacher.ids("orange"))


def test_no_picture_takes_the_frame_of_one_that_someone_else_has_moved(inbox, teacher):
    teacher.move([inbox.framed()], None, "red")
    expect(inbox(".tile.active")).to_have_count(0)
    inbox.keys("3")
    meant = inbox.framed()
    inbox.keys("2")
    has(teacher, red=9, orange=9)
    assert meant in teacher.ids("orange")


def test_a_key_brings_a_frame_that_was_scrolled_away_into_view_and_labels_nothing(inbox, teacher):
    inbox(".grid").evaluate("it => it.scrollTo(0, 9999)")
    inbox.keys("3")
    expect(inbox(".tile.active")).to_be_in_viewport()
    inbox.keys("2")
    has(teacher, orange=9)


def test_a_key_does_not_take_a_selection_that_is_out_of_sight(inbox, teacher):
    inbox.keys("Space", "End", "Delete")
    expect(inbox(f".tile{SELECTED}")).to_be_in_viewport()
    inbox.keys("2")
    has(teacher, orange=9)


def test_undo_puts_the_frame_back_after_a_visit_to_another_view(inbox, teacher):
    meant = inbox.framed()
    inbox.keys("1")
    inbox.show("Classes")
    inbox.show("Inbox")
    inbox.keys("ArrowRight", "Control+z", "3")
    has(teacher, pink=9)
    assert meant in teacher.ids("pink")


def test_in_a_group_keys_go_to_its_name_and_undo_opens_it_again(tab, teacher):
    teacher.add(tiny.images("cold", 5))
    tab.show("Inbox")
    tab(".group").first.click()
    tab(".tile:visible").last.click()
    tab.keys("Enter")
    tab.page.keyboard.type("icr")
    tab(".tile:visible").first.click()
    tab.keys("Backspace", "1", "Enter")
    has(teacher, ic1=3)
    tab.keys("Control+z")
    tab.page.keyboard.type("ice\n")
    has(teacher, ice=3)


@pytest.mark.parametrize("unheard", ["inbox", "mine$"])
def test_an_old_guess_does_not_bring_a_deleted_class_back(inbox, teacher, unheard):
    guess = inbox(".tile.active .guess").inner_text()
    release = inbox.hold(unheard)
    teacher.post("/classes/delete", name=guess)
    if unheard == "inbox":
        expect(inbox(".tile.active")).to_have_text("No guess yet")
    inbox.keys("Enter")
    release()
    if unheard != "inbox":
        expect(inbox(".failures")).to_contain_text(f"no class “{guess}” any more")
    expect(inbox(".tile.active .guess")).not_to_have_text(guess)
    has(teacher, **{guess: None})


def test_a_number_key_keeps_its_class_in_every_view_and_after_a_reload(inbox, teacher):
    teacher.post("/classes", name="amber")
    teacher.post("/classes/rename", name="pink", to="coral")
    teacher.post("/classes/delete", name="red")
    inbox.page.reload()
    expect(inbox(".classes .chip")).to_have_text(["orange2", "coral3", "amber4"])
    expect(inbox(".grid")).to_be_focused()
    inbox.keys("1", "3")
    has(teacher, red=None, pink=None, coral=9, amber=0)


def test_a_double_click_acts_once(inbox, teacher):
    inbox.keys("1", "1", "Space")
    inbox.double_click(inbox(".classes .chip", "pink"))
    has(teacher, red=10, pink=9)
    inbox.double_click(inbox("#undo"))
    inbox.keys("Escape", "2")
    has(teacher, red=10, orange=9)


def test_a_selects_the_next_twenty(inbox, teacher):
    pictures = teacher.get("/inbox")["pictures"]
    inbox.keys("ArrowRight", "ArrowRight", "a")
    fitting = [it["id"] for it in pictures[2:] if it["familiar"] and it["novelty"] <= 1]
    assert inbox.tiles(SELECTED)[:5] == fitting[:5]
    inbox.keys("a", "3")
    has(teacher, pink=28)
    assert {*fitting[20:40]} < {*teacher.ids("pink")}


def test_buttons_and_delete_take_no_picture_that_is_not_selected(inbox, teacher):
    for text in ("pink", "Delete", "Accept guess"):
        inbox(".labelling button", text).click()
    inbox.keys("Delete", "Backspace")
    expect(inbox(".toast")).to_contain_text("Select some pictures first")
    inbox.keys("2")
    has(teacher, orange=9)
    assert teacher.get()["inbox"] == 59


def test_the_class_finder_takes_the_name_that_was_typed(inbox, teacher):
    inbox.keys("l", "Enter")
    inbox.page.keyboard.type("pin\n")
    inbox.keys("l", "r", "a", "n", "ArrowDown", "Enter", "l", "R", "E", "D", "Enter")
    has(teacher, pin=1, orange=9, red=9)


def test_keys_work_after_any_button_and_tab_leaves_the_grid(inbox, teacher):
    inbox.button("Sort again").click()
    inbox.keys("3")
    inbox(".toast button").click()
    inbox("#history").click()
    inbox.button("Close").click()
    inbox.keys("Space", "2")
    has(teacher, orange=9)
    inbox.keys("Shift+Tab")
    expect(inbox(".classes .chip").last).to_be_focused()


def test_keys_work_once_the_first_pictures_have_come_through_the_dialog(tab, teacher):
    tab.show("Inbox")
    tab.choose(tab.button("Add photos"), tab.saved(tiny.images("warm", 1, seed=9)[:1]))
    expect(tab(".guess")).to_have_text("red")
    tab.double_click(tab("#tabs a", "Inbox"))
    tab.keys("Enter")
    has(teacher, red=9)


def test_undo_while_typing_takes_back_only_text(tab, teacher):
    tab.drop(tab("section[aria-label=red]"), tab.saved(COLD[:2]))
    tab.page.get_by_label("New class").press_sequentially("gren")
    tab.keys(*["Control+z"] * 6)
    tab.page.keyboard.type("green\n")
    has(teacher, red=10, green=0)


def test_the_camera_goes_with_its_view_and_its_burst_is_one_step(tab, teacher, client):
    tab.page.select_option("#task", "cold")
    tab.page.select_option("#task", "mine")
    steps = len(teacher.get()["steps"])
    tab("section[aria-label=red]").get_by_text("Camera").click()
    expect(tab(".camera")).to_contain_text("between pictures")
    while teacher.counts()["red"] < 11:  # two shots may show the same
        tab.keys("Space")
        tab.page.wait_for_timeout(150)
    expect(tab("#activity")).to_be_hidden()
    assert len(teacher.get()["steps"]) == steps + 1
    tab.keys("Control+z")
    has(teacher)
    tab.page.go_back()
    expect(tab("#task")).to_have_value("cold")
    expect(tab("video")).to_have_count(0)


def test_the_camera_leaves_the_answer_in_sight(tab):
    tab.show("Try")
    tab.button("Camera").click()
    expect(tab(".camera")).to_contain_text("between pictures")
    tab.button("Take a picture").click()
    tab(".answer .detail").click(trial=True)  # which waits until nothing covers it
    for part in (".answer .label", "video"):
        expect(tab(part)).to_be_in_viewport(ratio=1)


def test_a_dialog_goes_with_its_view(inbox):
    inbox.keys("l")
    inbox.page.go_back()
    expect(inbox(".class-cards")).to_be_visible()
    expect(inbox("dialog")).to_have_count(0)


def test_back_leaves_a_task_that_can_only_be_tried(tab, bank):
    bank.learn(tiny.pairs("warm", 4), task="tags", multi_label=True)
    tab.page.select_option("#task", "tags")
    tab.show("Try")
    tab.page.go_back()
    expect(tab("#task")).to_have_value("mine")


def test_the_file_input_is_in_the_page_while_its_dialog_is_open(tab):
    with tab.page.expect_file_chooser() as dialog:
        tab.button("Add photos").first.click()
    assert dialog.value.element.evaluate("it => it.isConnected")


def test_an_undo_that_later_steps_rest_on_asks_before_it_takes_them_along(tab, teacher):
    teacher.post("/classes/rename", name="red", to="ruby")
    teacher.post("/classes/rename", name="ruby", to="pink", merge=True)
    teacher.post("/classes/delete", name="pink")
    expect(tab("#summary tbody th")).to_have_text(["orange"])
    tab("#history").click()
    tab(".history li", "Renamed").get_by_text("Undo").click()
    expect(tab("dialog li")).to_have_text(["Merged “ruby” into “pink”", "Deleted the class “pink”"])
    tab.button("Undo all 3").click()
    has(teacher)


def test_an_undo_during_an_upload_takes_all_of_it_back(tab, teacher):
    release = tab.hold(r"pictures\?wait")
    tab.drop(tab("section[aria-label=red]"), tab.saved(COLD))
    expect(tab("#activity")).to_contain_text("36 pictures left")
    tab.keys("Control+z")
    release()
    expect(tab(".toast")).to_contain_text("Undone: Added 16")
    expect(tab("#activity")).to_be_hidden()
    assert teacher.counts() == EVEN


def test_an_upload_goes_on_if_its_undo_is_called_off(tab, teacher):
    release = tab.hold(r"pictures\?wait", after=1)
    tab.drop(tab("section[aria-label=red]"), tab.saved(COLD))
    has(teacher, red=24)
    teacher.move(teacher.ids("red")[:1], "red", "pink")
    tab.keys("Control+z")
    release()
    tab.button("Cancel").click()
    has(teacher, red=43, pink=9)


def test_an_upload_that_was_brought_back_is_the_next_to_undo(tab, teacher):
    tab.page.get_by_label("New class").fill("ice")
    tab.keys("Enter")
    expect(tab("section[aria-label=ice]")).to_be_visible()
    tab.drop(tab("section[aria-label=red]"), tab.saved(COLD[:2]))
    has(teacher, red=10, ice=0)
    tab.keys("Control+z")
    tab.button("Bring back").click()
    expect(tab(".toast")).to_contain_text("Added 2 pictures again")
    tab.keys("Control+z")
    has(teacher, ice=0)


def test_labels_that_are_given_while_the_server_is_away_are_sent_when_it_is_back(bank, open_tab):
    with served(bank, teach=True) as client:
        Teacher(client, "warm").add(COLD[:4])
        tab = open_tab(client, "#task=warm&view=inbox")
        expect(tab(".grid")).to_be_focused()
    order = tab.tiles()
    tab.keys("1", "1", "3")
    expect(tab("#activity")).to_contain_text("3 changes not saved yet")
    with served(bank, teach=True, port=client.base_url.port) as client:
        expect(tab("#activity")).to_be_hidden()
        teacher = Teacher(client, "warm")
        assert {*order[:2]} < {*teacher.ids("orange")} and teacher.ids() == order[3:]


def test_a_label_that_fails_stays_in_sight_and_can_be_sent_again(inbox, teacher):
    release = inbox.answer_with("move", 500)
    inbox.keys("3")
    expect(inbox(".failures")).to_contain_text("Moving 1 picture to “pink”")
    release()
    inbox.keys("End", "2")
    has(teacher, orange=9)
    inbox.button("Try again").click()
    has(teacher, orange=9, pink=9)


def test_a_failed_upload_is_in_sight_wherever_the_page_is_scrolled(tab, teacher, tmp_path):
    for number in range(12):
        teacher.post("/classes", name=f"z{number:02}")
    (tmp_path / "bad.png").write_bytes(b"no")
    tab.choose(tab("section[aria-label=z11]").get_by_text("Add photos"), [tmp_path / "bad.png"])
    expect(tab(".failures li")).to_be_in_viewport(ratio=1)


def test_check_says_why_it_has_no_list_and_tries_again(tab):
    release = tab.answer_with("suspects", 500)
    tab.show("Check")
    expect(tab("#view")).to_contain_text("The server failed (500)")
    release()
    expect(tab("#view").get_by_text("No label is at odds")).to_be_visible()
    expect(tab("#view").get_by_text("The server failed")).to_be_hidden()


def test_guesses_arrive_while_someone_scrolls(tab, teacher, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("diki.serve.teach.learner.Learner.work", lambda self: False)
        teacher.add(tiny.images("warm", 20, seed=9), wait=False)
        tab.show("Inbox")
        tab(".tile", "No guess yet").first.hover()
        tab.page.mouse.wheel(0, 300)
        tab.keys("ArrowDown")
        meant = tab.framed()
    expect(tab(".tile", "No guess yet")).to_have_count(0)
    assert tab.framed() == meant


def test_a_training_that_fails_is_told_in_any_view(tab, teacher, held_training, monkeypatch):
    tab.show("Ship")
    tab.button("Train").click()
    expect(tab("#view")).to_contain_text("Step 3 of 4")
    tab.show("Classes")
    monkeypatch.setattr("diki.model.learn.with_branch", None)
    held_training.set()
    expect(tab(".failures")).to_contain_text("Training “mine”")
