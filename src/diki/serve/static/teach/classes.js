// The view of all classes: a card for each, to drop pictures on.

import { arrange, button, count, h, redraw } from "../dom.js";
import { chooseFiles } from "../files.js";
import { act } from "./actions.js";
import { addButtons, byFolders, into } from "./adding.js";
import { goodChip } from "./class.js";
import { nameForm } from "./dialogs.js";
import { address, store } from "./store.js";
import { thumbnail } from "./thumbnails.js";

export function classesView({ task }) {
  const cards = new Map();
  const list = h(".class-cards");
  const form = nameForm(
    { label: "New class", verb: "Add class", placeholder: "Name a new class" },
    (name) => act(task, "/classes", { json: { name } }),
  );
  const chooseFolder = () => chooseFiles(byFolders(task)(), { webkitdirectory: true });
  const element = h(
    ".stack",
    h(
      ".dropzone",
      form,
      h(
        "p.note",
        "Or drop folders here, and each becomes a class. ",
        button(".link", "Choose a folder", chooseFolder),
      ),
    ),
    list,
  );

  function update() {
    const { classes, good } = store.state;
    for (const found of classes) {
      const { name } = found;
      if (!cards.has(name))
        cards.set(name, h("section.card.stack", { "data-drop": name, "aria-label": name }));
      redraw(cards.get(name), [found, good], () => card(task, found, name === good));
    }
    arrange(
      list,
      classes.map(({ name }) => cards.get(name)),
    );
  }

  const drop = (target) => (target ? into(task, target.dataset.drop) : byFolders(task))();
  return { element, update, drop };
}

function card(task, { name, pictures, latest }, isGood) {
  const href = address({ view: "class", label: name });
  return [
    h(
      ".heading",
      h("h2", h("a", { href }, name), isGood && goodChip()),
      h("span.note", count(pictures, "picture")),
    ),
    pictures
      ? h(
          "a.covers",
          { href, tabIndex: -1, "aria-hidden": true, draggable: false },
          latest.map((id) => thumbnail({ id })),
        )
      : h("p.covers.empty.note", "Drop photos or a folder here"),
    h(".row", addButtons(`Pictures of “${name}”`, into(task, name))),
  ];
}
