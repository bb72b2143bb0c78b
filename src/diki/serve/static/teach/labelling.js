// A grid of one class's pictures or the inbox's, with the buttons and keys that move them.

import { button, count, h, redraw } from "../dom.js";
import { move, remove } from "./actions.js";
import { pickClass } from "./dialogs.js";
import { Grid } from "./grid.js";
import { classNames, isNewClass } from "./store.js";
import { enlarge } from "./thumbnails.js";

const NUMBER_KEYS = 9;

export class Labelling {
  #commands;
  #names = [];
  #toolbar = h(".row");
  #classes = h(".row.classes");

  /**
   * `label` is where the pictures are. `commands` come before the usual ones, each
   * {text, key, shown, run}. `onleave(pictures, sent)` follows when some go.
   */
  constructor({ label, caption, commands = [], onleave }) {
    Object.assign(this, { label, onleave });
    this.grid = new Grid({ caption, onchange: () => this.draw(), onopen: enlarge });
    this.#commands = [
      ...commands,
      { text: "Label as…", key: "l", shown: "L", run: () => this.#pick() },
      ...(label
        ? [{ text: "To the inbox", key: "i", shown: "I", run: () => this.moveTo(() => null) }]
        : []),
      {
        text: "Enlarge",
        key: "v",
        shown: "V",
        run: () => this.grid.active && enlarge(this.grid.active),
      },
      { text: "Delete", style: ".danger", key: "delete", shown: "Del", run: () => this.#delete() },
    ];
    const keys = "Arrows move. Space or a click selects, Shift selects a run, and Esc clears.";
    this.element = h(
      ".stack.labelling",
      { onkeydown: (event) => this.#press(event) },
      this.#toolbar,
      this.#classes,
      this.grid.element,
      h("p.note.keys", keys),
    );
  }

  /** `to(picture)` gives each one's new class, null for the inbox, or undefined to leave it. */
  moveTo(to, pictures = this.grid.targets(), isNew = false) {
    const going = pictures.filter((picture) => ![undefined, this.label].includes(to(picture)));
    this.#leave(going, () =>
      move(
        going.map((it) => ({ id: it.id, label: this.label, to: to(it) })),
        isNew,
      ),
    );
  }

  draw() {
    const { selectedCount, pictures } = this.grid;
    const control = ({ style = "", text, run, shown }) =>
      button(style, text, () => this.#run(run), shown);
    const all = () => this.grid.select(selectedCount ? [] : this.grid.pictures.map(({ id }) => id));
    redraw(this.#toolbar, [selectedCount, pictures.length], () => [
      this.#commands.map(control),
      h("span.spacer"),
      h(
        "span.note.selection",
        selectedCount ? `${selectedCount} selected` : count(pictures.length, "picture"),
      ),
      control({ style: ".link", text: selectedCount ? "Select none" : "Select all", run: all }),
    ]);
    redraw(this.#classes, classNames(), () => this.#numbered().map(control));
  }

  /** A class keeps its number for as long as the view is open. */
  #numbered() {
    const names = classNames();
    this.#names = [...new Set([...this.#names, ...names])].slice(0, NUMBER_KEYS);
    return this.#names
      .map((name, at) => ({
        text: name,
        style: ".chip",
        key: `${at + 1}`,
        shown: `${at + 1}`,
        run: () => this.moveTo(() => name),
      }))
      .filter(({ text }) => text !== this.label && names.includes(text));
  }

  #run(run) {
    if (this.element.ariaBusy === "true") return;
    this.grid.element.focus({ preventScroll: true });
    run();
  }

  #press(event) {
    const key = event.key === "Backspace" ? "delete" : event.key.toLowerCase();
    const isButtons = event.target.matches("button") && key === "enter";
    const command = [...this.#commands, ...this.#numbered()].find((it) => it.key === key);
    if (!command || isButtons || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!event.repeat) this.#run(command.run);
  }

  async #pick() {
    const pictures = this.grid.targets();
    const name =
      pictures.length &&
      (await pickClass(`Label ${count(pictures.length, "picture")}`, classNames()));
    if (name) this.moveTo(() => name, pictures, isNewClass(name));
  }

  #delete() {
    const pictures = this.grid.targets();
    this.#leave(pictures, () => remove(pictures.map(({ id }) => ({ id, label: this.label }))));
  }

  /** They vanish at once, so that the next key meets the next picture. */
  #leave(pictures, send) {
    if (!pictures.length) return;
    const gone = new Set(pictures.map(({ id }) => id));
    this.grid.show(this.grid.pictures.filter(({ id }) => !gone.has(id)));
    this.onleave(pictures, send());
  }
}
