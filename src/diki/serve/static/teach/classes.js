// The view of all classes: a card for each, to drop pictures on.

import { call } from "../api.js";
import { arrange, button, count, h, redraw } from "../dom.js";
import { chooseFiles } from "../files.js";
import { announce } from "./actions.js";
import { addButtons, into } from "./adding.js";
import { nameForm, pickClass } from "./dialogs.js";
import { address, classNames, isNewClass, place, refresh, route, store } from "./store.js";
import { thumbnail } from "./thumbnails.js";
import { upload } from "./uploads.js";

export function classesView() {
  const cards = new Map();
  const list = h(".class-cards");
  const form = nameForm(
    { label: "New class", verb: "Add class", placeholder: "Name a new class" },
    async (name) => {
      announce(await call(route("/classes"), { json: { name } }), place().task);
      await refresh();
    },
  );
  const element = h(
    ".stack",
    h(
      ".dropzone",
      form,
      h(
        "p.note",
        "Or drop folders here, and each becomes a class. ",
        button(".link", "Choose a folder", () => chooseFiles(byFolder, { webkitdirectory: true })),
      ),
    ),
    list,
  );

  function update() {
    const { classes } = store.state;
    for (const found of classes) {
      const { name } = found;
      if (!cards.has(name))
        cards.set(name, h("section.card.stack", { "data-drop": name, "aria-label": name }));
      redraw(cards.get(name), found, () => card(found));
    }
    arrange(
      list,
      classes.map(({ name }) => cards.get(name)),
    );
  }

  const drop = (found, target) => (target ? into(target.dataset.drop) : byFolder)(found);
  return { element, update, drop };
}

function card({ name, pictures, latest }) {
  const href = address({ view: "class", label: name });
  return [
    h(
      ".heading",
      h("h2.clip", h("a", { href, title: name }, name)),
      h("span.note", count(pictures, "picture")),
    ),
    pictures
      ? h(
          "a.covers",
          { href, tabIndex: -1, "aria-hidden": true, draggable: false },
          latest.map((id) => thumbnail({ id })),
        )
      : h("p.covers.empty.note", "Drop photos or a folder here"),
    h(".row", addButtons(`Pictures of “${name}”`, into(name))),
  ];
}

/** A picture's class is the folder that holds it. For those in none, it asks. */
async function byFolder(found) {
  const loose = found.filter(({ folder }) => !folder).length;
  const chosen =
    loose && (await pickClass(`Which class is for ${count(loose, "picture")}?`, classNames()));
  if (loose && !chosen) return;
  upload(
    found.map(({ file, folder }) => ({ file, label: folder ?? chosen })),
    loose > 0 && isNewClass(chosen),
  );
}
