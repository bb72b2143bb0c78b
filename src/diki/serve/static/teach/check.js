// The view of labels that look wrong, each beside the pictures most like it.

import { arrange, button, h, redraw } from "../dom.js";
import { act, move, remove } from "./actions.js";
import { pickClass } from "./dialogs.js";
import { Live } from "./live.js";
import { classNames, store } from "./store.js";
import { captioned } from "./thumbnails.js";

export function checkView({ task }) {
  const rows = new Map(); // by id, in the order that they first came, so that the list holds still
  const live = new Live(task, "/suspects", "Looking…", receive);
  const intro = h("p.note");
  // The next row takes the focus of a settled one, and must not get a key that is held down.
  const onkeydown = (event) => event.repeat && event.key === "Enter" && event.preventDefault();
  const list = h(".stack", { onkeydown });

  /** `send(onundo)` makes the change. The row is only hidden, so an undo shows it in its place. */
  function settle(suspect, send) {
    const row = rows.get(suspect.id);
    const focus = (it) => it?.querySelector(".row button").focus();
    const shown = [...rows.values()].filter((it) => !it.hidden);
    send(() => {
      live.expect([suspect], { areThere: true });
      row.hidden = false;
      focus(row);
    });
    live.expect([suspect], { areThere: false });
    focus(shown[shown.indexOf(row) + 1] ?? shown.at(-2));
    row.hidden = true;
  }

  function draw(suspect) {
    const { id, label, suggested, neighbours, likely } = suspect;
    const json = { pictures: [{ id, label }] };
    const relabel = (to, isNew) =>
      settle(suspect, (onundo) => move(task, [{ id, label, to }], { isNew, onundo }));
    const what = "Keeping a label";
    const keep = () =>
      settle(suspect, (onundo) => act(task, "/pictures/confirm", { json }, { what, onundo }));
    const discard = () => settle(suspect, (onundo) => remove(task, json.pictures, { onundo }));
    const pick = async () => {
      const chosen = await pickClass("Label it", classNames());
      if (chosen && chosen.name !== label) relabel(chosen.name, chosen.isNew);
    };
    return [
      captioned(suspect, h("b", label)),
      h(
        ".stack",
        h(
          "p",
          "Labelled ",
          h("b", label),
          ", but looks more like ",
          h("b", suggested),
          ". ",
          h(
            likely ? "span.warn" : "span.note",
            likely ? "The label is likely wrong." : "It may just be hard.",
          ),
        ),
        h(
          ".row",
          button("", `Keep “${label}”`, keep),
          button(likely ? ".primary" : "", `Change to “${suggested}”`, () => relabel(suggested)),
          button("", "Other…", pick),
          button(".danger", "Delete", discard),
        ),
        h(
          ".neighbours",
          h("span.note", "Most like it"),
          neighbours.map((it) => captioned(it, it.label)),
        ),
      ),
    ];
  }

  /** A row that is no suspect any more only fades, or the others would move under the pointer. */
  function receive(suspects) {
    const found = live.withChanges(suspects);
    const ids = new Set(found.map(({ id }) => id));
    for (const [id, row] of rows) {
      row.classList.toggle("cleared", !ids.has(id));
      row.hidden &&= !ids.has(id);
    }
    for (const suspect of found) {
      if (!rows.has(suspect.id)) rows.set(suspect.id, h("article.card.suspect"));
      const { label, suggested, neighbours, likely } = suspect;
      const facts = [label, suggested, likely, neighbours.map((it) => it.id + it.label)];
      redraw(rows.get(suspect.id), facts, () => draw(suspect));
    }
    arrange(list, [...rows.values()]);
  }

  function update() {
    live.update();
    intro.hidden = !live.value;
    intro.textContent = list.querySelector(".suspect:not(.cleared, [hidden])")
      ? "The other pictures speak against these labels. Keep those that are right."
      : `No label is at odds with the others${store.state.waiting ? ", of those learned so far" : ""}.`;
  }

  return { element: h(".stack", h("h2", "Check the labels"), live.status, intro, list), update };
}
