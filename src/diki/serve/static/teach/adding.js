// The three ways to bring pictures, as buttons.

import { button } from "../dom.js";
import { chooseFiles } from "../files.js";
import { useCamera } from "./camera.js";
import { upload } from "./uploads.js";

/** What to do with found files, for a class or for the inbox, which is null. */
export const into = (label) => (found) => upload(found.map(({ file }) => ({ file, label })));

export function addButtons(title, take, first = "") {
  return [
    button(first, "Add photos", () => chooseFiles(take)),
    button("", "Folder", () => chooseFiles(take, { webkitdirectory: true })),
    button("", "Camera", () => useCamera(title, take)),
  ];
}
