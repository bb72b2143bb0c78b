// Pictures from a drop or a file dialog, each as {file, folder}: the folder that held it, if any.

import { h } from "./dom.js";

const LITTER = /^(\.|__MACOSX$|Thumbs\.db$|desktop\.ini$)/i;

/** `take(found, target)` gets each drop, with the `[data-drop]` element under it, or null. */
export function watchDrops(take) {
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
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const found = await Promise.all(
      items.map((item) => {
        const entry = item.webkitGetAsEntry();
        return entry?.isDirectory ? below(entry) : [{ file: item.getAsFile(), folder: null }];
      }),
    );
    take(found.flat(), targetOf(event));
  });
}

/** Opens the system's dialog. `how` is {}, {webkitdirectory: true} or {capture: "environment"}. */
export function chooseFiles(take, how = {}) {
  const input = h("input", { type: "file", multiple: !how.capture, ...how });
  if (how.capture) input.accept = "image/*";
  input.onchange = () => {
    const found = [...input.files].map((file) => ({
      file,
      path: file.webkitRelativePath.split("/"),
    }));
    const kept = found.filter(({ path }) => !path.slice(1).some((name) => LITTER.test(name)));
    take(kept.map(({ file, path }) => ({ file, folder: path.at(-2) ?? null })));
  };
  input.click();
}

async function below(folder) {
  const reader = folder.createReader();
  const next = () => new Promise((resolve) => reader.readEntries(resolve, () => resolve([])));
  const found = [];
  for (let entries = await next(); entries.length; entries = await next()) {
    for (const entry of entries.filter(({ name }) => !LITTER.test(name))) {
      if (entry.isDirectory) found.push(await below(entry));
      else found.push({ file: await fileOf(entry), folder: folder.name });
    }
  }
  return found.flat();
}

/** One that cannot be opened comes as an empty file, so that it is named among the failures. */
function fileOf(entry) {
  return new Promise((resolve) => entry.file(resolve, () => resolve(new File([], entry.name))));
}
