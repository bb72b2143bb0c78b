// Pictures from a drop or a file dialog, each as {file, path}: its folders and then its name.

import { h } from "./dom.js";

const LITTER = /^(\.|__MACOSX$|Thumbs\.db$|desktop\.ini$)/i;

/**
 * `takerFor(target)` is asked at the moment of a drop, with the `[data-drop]` element under it, or
 * null. What it gives gets the files, once their folders have been read.
 */
export function watchDrops(takerFor) {
  let isOwn = false; // something of this page is being dragged, which a browser offers as a file
  let over = null;
  const hasFiles = (event) => !isOwn && event.dataTransfer.types.includes("Files");
  const targetOf = (event) => event.target.closest?.("[data-drop]") ?? null;
  const mark = (isDragging, target) => {
    over?.classList.remove("over");
    (over = target)?.classList.add("over");
    document.body.classList.toggle("dragging", isDragging && !target);
  };
  document.addEventListener("dragstart", () => (isOwn = true));
  for (const end of ["dragend", "pointermove"]) {
    document.addEventListener(end, () => (isOwn = false));
  }
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    mark(true, targetOf(event));
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || mark(false, null));
  document.addEventListener("drop", async (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    mark(false, null);
    const take = takerFor(targetOf(event));
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const found = await Promise.all(
      items.map((item) => {
        const entry = item.webkitGetAsEntry();
        return entry?.isDirectory ? below(entry, []) : [loose(item.getAsFile())];
      }),
    );
    take(found.flat());
  });
}

export const loose = (file) => ({ file, path: [file.name] });

let input = null;

/** Opens the system's dialog. `how` is {}, {webkitdirectory: true} or {capture: "environment"}. */
export function chooseFiles(take, how = {}) {
  const onchange = ({ target }) => {
    const found = [...target.files].map((file) => ({
      file,
      path: (file.webkitRelativePath || file.name).split("/"),
    }));
    take(found.filter(({ path }) => !path.slice(1).some((name) => LITTER.test(name))));
  };
  input?.remove();
  input = h("input", { type: "file", hidden: true, multiple: !how.capture, onchange, ...how });
  if (how.capture) input.accept = "image/*";
  document.body.append(input); // Safari on iOS reports no choice from an input outside the page
  input.click();
}

async function below(folder, above) {
  const path = [...above, folder.name];
  const reader = folder.createReader();
  const next = () => new Promise((resolve) => reader.readEntries(resolve, () => resolve([])));
  const found = [];
  for (let entries = await next(); entries.length; entries = await next()) {
    for (const entry of entries.filter(({ name }) => !LITTER.test(name))) {
      if (entry.isDirectory) found.push(await below(entry, path));
      else found.push({ file: await fileOf(entry), path: [...path, entry.name] });
    }
  }
  return found.flat();
}

/** One that cannot be opened comes as an empty file, so that it is named among the failures. */
function fileOf(entry) {
  return new Promise((resolve) => entry.file(resolve, () => resolve(new File([], entry.name))));
}
