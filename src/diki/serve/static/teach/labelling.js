// A grid of one class's pictures or the inbox's, with the buttons and keys that move them.
//
// A button acts on the selected pictures. A key does too, or else on the one in the frame.

import { button, count, h, redraw } from "../dom.js";
import { move, remove } from "./actions.js";
import { pickClass } from "./dialogs.js";
import { Grid } from "./grid.js";
import { toast } from "./messages.js";
import { classNames, store } from "./store.js";
import { enlarge } from "./thumbnails.js";

const fileName = ({ image }) => h("span.caption.note", { title: image }, image || "no name");

export class Labelling {
  #commands;
  #toolbar = h(".row");
  #classes = h(".row.classes");

  /**
   * `live` lists the pictures, and `label` is where they are. `onleave(pictures)` follows when some
   * go, and `onreturn()` when an undo brings them back.
   * `commands` come before the usual ones. Each is {text, key, shown}, with `on(pictures)`, or
   * with `run()` if it takes none.
   */
  constructor({ live, label, caption = fileName, commands = [], onleave, onreturn }) {
    Object.assign(this, { live, label, onleave, onreturn });
    this.grid = new Grid({ caption, onchange: () => this.draw(), onopen: enlarge });
    const toInbox = (pictures) => this.moveTo(pictures, () => null);
    const enlargeFramed = () => this.grid.framedInView() && enlarge(this.grid.framed);
    this.#commands = [
      ...commands,
      { text: "Label as…", key: "l", shown: "L", on: (pictures) => this.#pick(pictures) },
      ...(label ? [{ text: "To the inbox", key: "i", shown: "I", on: toInbox }] : []),
      { text: "Enlarge", key: "v", shown: "V", run: enlargeFramed },
      {
        text: "Delete",
        style: ".danger",
        key: "delete",
        shown: "Del",
        needsSelection: true,
        on: (pictures) => this.#delete(pictures),
      },
    ];
    const keys = "Arrows move. Space or a click selects, Shift selects a run, and Esc clears.";
    this.element = h(
      ".stack.labelling",
      this.#toolbar,
      this.#classes,
      this.grid.element,
      h("p.note.keys", keys),
    );
  }

  /** `to(picture)` gives each one's new class, null for the inbox, or undefined to leave it. */
  moveTo(pictures, to, isNew = false) {
    const going = pictures.filter((picture) => ![undefined, this.label].includes(to(picture)));
    const moves = going.map((it) => ({ id: it.id, label: this.label, to: to(it) }));
    this.#leave(going, (onundo) => move(this.live.task, moves, { isNew, onundo }));
  }

  focus() {
    this.grid.element.focus({ preventScroll: true });
  }

  /** Shows the frame, and takes the focus if nothing that the user chose has it. */
  resume() {
    if (!this.grid.pictures.length) return;
    if (this.grid.frameAt > 0) this.grid.frame(this.grid.framed);
    if (document.activeElement.matches("body, #tabs a")) this.focus();
  }

  press(event) {
    const key = event.key === "Backspace" ? "delete" : event.key.toLowerCase();
    const isControls = event.target.closest("button, a, summary") && [" ", "enter"].includes(key);
    if (isControls || !this.element.offsetParent) return;
    const isPlain = !(event.ctrlKey || event.metaKey || event.altKey);
    const all = [...this.#commands, ...this.#numbered()];
    const command = isPlain && all.find((it) => it.key === key);
    if (!command && !this.grid.press(event)) return;
    event.preventDefault();
    this.focus();
    if (command && !event.repeat) this.#run(command, true);
  }

  draw() {
    const { selected, pictures } = this.grid;
    const control = (command) => {
      const { style = "", text, shown } = command;
      return button(style, text, () => this.#run(command, false), shown);
    };
    const all = () => this.grid.select(selected.length ? [] : this.grid.pictures);
    redraw(this.#toolbar, [selected.length, pictures.length], () => [
      this.#commands.map(control),
      h("span.spacer"),
      h(
        "span.note.selection",
        selected.length ? `${selected.length} selected` : count(pictures.length, "picture"),
      ),
      control({ style: ".link", text: selected.length ? "Select none" : "Select all", run: all }),
    ]);
    redraw(this.#classes, this.#numbered(), () => this.#numbered().map(control));
  }

  /** The server gives a class its number, which it keeps in every tab and under any name. */
  #numbered() {
    return (store.state?.classes ?? [])
      .filter(({ name, key }) => key && name !== this.label)
      .sort((one, other) => one.key - other.key)
      .map(({ name, key }) => ({
        text: name,
        style: ".chip",
        key: `${key}`,
        shown: `${key}`,
        on: (pictures) => this.moveTo(pictures, () => name),
      }));
  }

  #run({ run, on, needsSelection }, isKey) {
    const { grid } = this;
    const { selected } = grid;
    if (run) run();
    else if (!selected.length && (needsSelection || !isKey)) {
      toast("Select some pictures first, with a click or Space.");
    } else if (!selected.length) {
      if (grid.framedInView()) on([grid.framed]);
    } else if (isKey && !selected.some((picture) => grid.isInSight(picture))) {
      grid.frame(selected[0]);
      toast(`${count(selected.length, "picture")} still selected. Press again, or Esc to clear.`);
    } else on(selected);
  }

  async #pick(pictures) {
    const chosen = await pickClass(`Label ${count(pictures.length, "picture")}`, classNames());
    if (chosen) this.moveTo(pictures, () => chosen.name, chosen.isNew);
  }

  #delete(pictures) {
    const seen = pictures.map(({ id }) => ({ id, label: this.label }));
    this.#leave(pictures, (onundo) => remove(this.live.task, seen, { onundo }));
  }

  /** They go at once, and an undo brings them back at once, so the next key meets what is shown. */
  #leave(pictures, send) {
    if (!pictures.length) return;
    const putBack = this.grid.remove(pictures);
    send(() => {
      this.live.expect(pictures, { areThere: true });
      this.onreturn?.();
      putBack();
    });
    this.live.expect(pictures, { areThere: false });
    this.onleave?.(pictures);
  }
}
