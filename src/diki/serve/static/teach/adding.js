// The ways to bring pictures, and where they go.
//
// A destination is a function that is called once for each drop, file dialog or burst of the camera.
// What it gives takes the files that were found.

import { button, count, h } from "../dom.js";
import { chooseFiles } from "../files.js";
import { useCamera } from "./camera.js";
import { openDialog, pickClass } from "./dialogs.js";
import { fail } from "./messages.js";
import { insist } from "./outbox.js";
import { classNames, place } from "./store.js";
import { forget } from "./undo.js";
import { Upload } from "./uploads.js";

const CLASSES_SHOWN = 5;

export function addButtons(title, destination, first = "") {
  return [
    button(first, "Add photos", () => chooseFiles(destination())),
    button("", "Folder", () => chooseFiles(destination(), { webkitdirectory: true })),
    button("", "Camera", () => useCamera(title, destination())),
  ];
}

/** A class, or the inbox, which is null. */
export const into = (task, label) => () => {
  let upload = null;
  return (found) => {
    if (!upload || upload.gesture.isUndone) upload = new Upload(task);
    upload.add(found.map(({ file }) => ({ file, label })));
  };
};

/** The classes that the folders name. For pictures in no folder, it asks. */
export const byFolders = (task) => () => async (found) => {
  const upload = new Upload(task); // at once, so that Ctrl+Z means this drop from now on
  const nested = found.filter(({ path }) => path.length > 1);
  const reading = nested.length ? await readingOf(task, nested) : {};
  const { classes = {}, left_out = {} } = reading ?? {};
  const pictures = Object.entries(classes).flatMap(([label, positions]) =>
    positions.map((at) => ({ file: nested[at].file, label, isNew: true })),
  );
  for (const [why, positions] of Object.entries(left_out)) {
    passOver(
      positions.map((at) => nested[at]),
      why,
    );
  }
  const loose = reading?.classes ? found.filter(({ path }) => path.length === 1) : found;
  const isAsked = reading && loose.some(({ file }) => !file.type || file.type.startsWith("image/"));
  const question = `Which class is for ${count(loose.length, "file")}?`;
  const chosen = isAsked && (await pickClass(question, place().task === task ? classNames() : []));
  if (chosen) {
    const { name: label, isNew } = chosen;
    upload.add(pictures.concat(loose.map(({ file }) => ({ file, label, isNew }))));
    return;
  }
  if (reading && loose.length && (pictures.length || !isAsked)) {
    passOver(loose, isAsked ? "they were given no class" : "they are no pictures");
  }
  if (pictures.length) upload.add(pictures);
  else forget(task, (it) => it === upload.gesture);
};

function passOver(found, why) {
  const paths = found.map(({ path }) => path.join("/"));
  fail({ what: `Passed over ${some(paths, 1)}`, why });
}

/** The server reads the folders, as `diki learn` does. An empty reading makes one class of all. */
async function readingOf(task, found) {
  const paths = found.map(({ path }) => path.join("/"));
  const readings = await insist(task, "/folders", {}, { json: { paths } }).catch((error) =>
    fail({ what: `Reading the folders (${some(paths, 1)})`, why: error.message }),
  );
  if (!readings || (readings.length === 1 && !readings[0].doubts.length)) return readings?.[0];
  const offer = (close, reading, text, note) =>
    h("button.reading", { onclick: () => close(reading) }, h("b", text), h("span.note", note));
  return openDialog("Which folders are the classes?", (close) => [
    readings.map((reading) => {
      const pictures = count(Object.values(reading.classes).flat().length, "picture");
      const text = `${pictures} of ${some(Object.keys(reading.classes), CLASSES_SHOWN)}`;
      return offer(close, reading, text, `But ${reading.doubts.join("; ")}.`);
    }),
    offer(close, {}, "None of them", "All the pictures are of one class."),
  ]);
}

function some(names, most) {
  const more = names.length - most;
  const shown = names.slice(0, most).map((name) => `“${name}”`);
  return shown.join(", ") + (more > 0 ? ` and ${more.toLocaleString("en")} more` : "");
}
