// The view of one class: all its pictures, and marking, renaming, merging or deleting it.

import { button, count, h, redraw } from "../dom.js";
import { act } from "./actions.js";
import { addButtons, into } from "./adding.js";
import { confirm, nameForm, openDialog, pickClass, sameName } from "./dialogs.js";
import { Labelling } from "./labelling.js";
import { Live } from "./live.js";
import { address, classNames, place, store } from "./store.js";
import { stopUploads } from "./uploads.js";

export function classView({ task, label }) {
  const live = new Live(
    task,
    `/pictures?${new URLSearchParams({ label })}`,
    "Loading…",
    (found) => {
      const isFirst = !labelling.grid.pictures.length;
      labelling.grid.show(live.withChanges(found));
      if (isFirst) labelling.resume();
    },
  );
  const labelling = new Labelling({ live, label });
  const gone = h("p.banner", `There is no class “${label}” any more.`);
  const [title, controls] = [h("h2.spacer.title"), h(".row")];
  const content = h(".stack.filling", live.status, labelling.element);
  const element = h(
    ".stack.filling",
    h(".row", h("a", { href: address({}) }, "Classes"), "›", title, controls),
    gone,
    content,
  );

  function update() {
    const isGood = store.state.good === label;
    gone.hidden = classNames().includes(label);
    controls.hidden = content.hidden = !gone.hidden;
    redraw(title, isGood, () => [label, isGood && goodChip()]);
    redraw(controls, isGood, () => [
      addButtons(`Pictures of “${label}”`, into(task, label)),
      button("", isGood ? "Unmark" : "Mark as good", () => mark(task, isGood ? null : label)),
      button("", "Rename", () => rename(task, label)),
      button("", "Merge", () => merge(task, label)),
      button(".danger", "Delete class", () => deleteClass(task, label)),
    ]);
    labelling.draw();
    if (gone.hidden) live.update();
  }

  return {
    element,
    update,
    press: (event) => labelling.press(event),
    resume: () => labelling.resume(),
    drop: into(task, label),
  };
}

export const goodChip = () =>
  h("span.chip.good", { title: "Pictures are searched for defects against this class." }, "good");

async function mark(task, name) {
  const text =
    "Each picture is then compared with these, patch by patch, and Try shows the strangest " +
    "place. Every other class counts as a kind of defect. It works best with 16 good pictures " +
    "or more, taken alike.";
  if (name && !(await confirm(`Look for defects against “${name}”?`, text, "Mark it", ".primary")))
    return;
  act(task, "/classes/good", { json: { name } }, { what: "Changing the good class" });
}

async function rename(task, label) {
  const options = { label: "New name", verb: "Rename", value: label, autofocus: true };
  const to = await openDialog(`Rename “${label}”`, (close) => nameForm(options, close));
  if (!to || to === label) return;
  const taken = classNames().find((name) => name !== label && sameName(name, to));
  const text = `There is already a class “${taken}”. The pictures of “${label}” can join it.`;
  if (!taken || (await confirm("Merge the two?", text, "Merge")))
    end(task, "rename", { name: label, to: taken ?? to, merge: Boolean(taken) });
}

async function merge(task, label) {
  const others = classNames().filter((name) => name !== label);
  const to = await pickClass(`Merge “${label}” into…`, others, { onlyKnown: true });
  if (to) end(task, "rename", { name: label, to: to.name, merge: true });
}

async function deleteClass(task, name) {
  const { pictures } = store.state.classes.find((it) => it.name === name);
  const text =
    `Its ${count(pictures, "picture")} will be forgotten, and uploads deleted from the disk. ` +
    "Undo can bring them back for the next 30 actions, unless the server stops.";
  if (pictures && !(await confirm(`Delete “${name}”?`, text, "Delete"))) return;
  await stopUploads((job) => job.upload.task === task && job.label === name);
  end(task, "delete", { name });
}

/** After this the class has no view, so a user who is still there goes to the others. */
async function end(task, action, json) {
  const what = `${json.merge ? "Merging" : json.to ? "Renaming" : "Deleting"} “${json.name}”`;
  const done = await act(task, `/classes/${action}`, { json }, { what });
  if (done && place().task === task && place().label === json.name) location.replace(address({}));
}
