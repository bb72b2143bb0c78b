// The view of one class: all its pictures, and renaming, merging or deleting it.

import { call } from "../api.js";
import { button, count, h } from "../dom.js";
import { act, complain, isSending } from "./actions.js";
import { addButtons, into } from "./adding.js";
import { confirm, nameForm, openDialog, pickClass, sameName } from "./dialogs.js";
import { Labelling } from "./labelling.js";
import { address, classNames, route, store, versionOf } from "./store.js";
import { stopUploads } from "./uploads.js";

export function classView({ label }) {
  let listed = null; // the version of the task that the grid shows
  let edits = 0;
  const labelling = new Labelling({
    label,
    caption: ({ image }) => h("span.caption.note.clip", image || "no name"),
    onleave: () => {
      edits += 1;
      listed = null;
    },
  });
  const gone = h("p.banner", `There is no class “${label}” any more.`);
  const controls = h(
    ".row",
    addButtons(`Pictures of “${label}”`, into(label)),
    button("", "Rename", () => rename(label)),
    button("", "Merge", () => merge(label)),
    button(".danger", "Delete class", () => deleteClass(label)),
  );
  const element = h(
    ".stack.filling",
    h(".row", h("a", { href: address({}) }, "Classes"), "›", h("h2.spacer", label), controls),
    gone,
    labelling.element,
  );

  async function update() {
    gone.hidden = classNames().includes(label);
    controls.hidden = labelling.element.hidden = !gone.hidden;
    labelling.draw();
    const version = versionOf(store.state);
    if (!gone.hidden || listed === version || isSending()) return;
    const [isFirst, before] = [!labelling.grid.pictures.length, edits];
    listed = version;
    const found = await call(route(`/pictures?${new URLSearchParams({ label })}`)).catch(
      (error) => {
        listed = null;
        if (error.status && error.status !== 404) complain(error);
      },
    );
    if (!found || edits !== before || listed !== version) return;
    const known = new Map(labelling.grid.pictures.map((picture) => [picture.id, picture]));
    labelling.grid.show(found.map((picture) => known.get(picture.id) ?? picture));
    if (isFirst && !document.querySelector("dialog"))
      labelling.grid.element.focus({ preventScroll: true });
  }

  return { element, update, drop: into(label) };
}

async function rename(label) {
  const options = { label: "New name", verb: "Rename", value: label, autofocus: true };
  const to = await openDialog(`Rename “${label}”`, (close) => nameForm(options, close));
  if (!to || to === label) return;
  const taken = classNames().find((name) => name !== label && sameName(name, to));
  const text = `There is already a class “${taken}”. The pictures of “${label}” can join it.`;
  if (!taken || (await confirm("Merge the two?", text, "Merge")))
    become(label, taken ?? to, Boolean(taken));
}

async function merge(label) {
  const others = classNames().filter((name) => name !== label);
  const to = await pickClass(`Merge “${label}” into…`, others, { onlyKnown: true });
  if (to) become(label, to, true);
}

async function become(name, to, merge) {
  if (await act("/classes/rename", { name, to, merge })) location.replace(address({}));
}

async function deleteClass(name) {
  const { pictures } = store.state.classes.find((it) => it.name === name);
  const text =
    `Its ${count(pictures, "picture")} will be forgotten, and uploads deleted from the disk. ` +
    "Undo can bring them back until the server stops.";
  if (pictures && !(await confirm(`Delete “${name}”?`, text, "Delete"))) return;
  await stopUploads(name);
  if (await act("/classes/delete", { name })) location.replace(address({}));
}
