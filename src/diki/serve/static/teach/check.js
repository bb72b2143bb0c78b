// The view of labels that look wrong, each beside the pictures most like it.

import { call } from "../api.js";
import { arrange, button, h, redraw } from "../dom.js";
import { act, complain, isSending, move, remove } from "./actions.js";
import { pickClass } from "./dialogs.js";
import { classNames, isNewClass, route, store, versionOf } from "./store.js";
import { captioned } from "./thumbnails.js";

export function checkView() {
  const rows = new Map(); // by id, in the order that they first came, so that the list holds still
  const intro = h("p.note", "Looking…");
  const list = h(".stack");
  let listed = null;
  let edits = 0;
  // The next row slides into the place of a settled one, and must not get its second click or key.
  list.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), true);
  list.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };

  function settle(suspect, sending) {
    const row = rows.get(suspect.id);
    if (!row) return sending;
    const next = row.nextElementSibling ?? row.previousElementSibling;
    next?.querySelector(".row button").focus();
    rows.delete(suspect.id);
    row.remove();
    edits += 1;
    listed = null;
    return sending;
  }

  function draw(suspect) {
    const { id, label, suggested, neighbours, likely } = suspect;
    const relabel = (to) =>
      to && to !== label && settle(suspect, move([{ id, label, to }], isNewClass(to)));
    const keep = () => settle(suspect, act("/pictures/confirm", { pictures: [{ id, label }] }));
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
          button("", "Other…", async () => relabel(await pickClass("Label it", classNames()))),
          button(".danger", "Delete", () => settle(suspect, remove([{ id, label }]))),
        ),
        h(
          ".neighbours",
          h("span.note", "Most like it"),
          neighbours.map((it) => captioned(it, it.label)),
        ),
      ),
    ];
  }

  async function update() {
    const version = versionOf(store.state);
    if (listed === version || isSending()) return;
    const before = edits;
    listed = version;
    const found = await call(route("/suspects")).catch(complain);
    if (!found || edits !== before || listed !== version) return;
    for (const id of rows.keys()) if (!found.some((it) => it.id === id)) rows.delete(id);
    for (const suspect of found) {
      if (!rows.has(suspect.id)) rows.set(suspect.id, h("article.card.suspect"));
      const { label, suggested, neighbours, likely } = suspect;
      const facts = [label, suggested, likely, neighbours.map((it) => it.id + it.label)];
      redraw(rows.get(suspect.id), facts, () => draw(suspect));
    }
    arrange(list, [...rows.values()]);
    intro.textContent = found.length
      ? "The other pictures speak against these labels. Keep those that are right."
      : "No label is at odds with the others.";
  }

  return { element: h(".stack", h("h2", "Check the labels"), intro, list), update };
}
