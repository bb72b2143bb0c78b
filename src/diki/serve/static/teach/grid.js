// Pictures to select, by pointer or keys. Only those in view exist, so thousands scroll smoothly.

import { arrange, h } from "../dom.js";
import { thumbnail } from "./thumbnails.js";

const LEAST_WIDTH = 112;
const GAP = 8;
const CAPTION = 26;
const SPARE_ROWS = 2;

export class Grid {
  pictures = [];
  #selected = new Set(); // ids
  #active = 0; // the place that the keys are at
  #anchor = 0; // where a range starts
  #tiles = new Map(); // by picture
  #sheet = h(".sheet");

  /** `caption(picture)` gives an element. `onchange()` follows any change of the selection. */
  constructor({ caption, onchange, onopen }) {
    Object.assign(this, { caption, onchange, onopen });
    this.element = h(
      ".grid",
      {
        tabIndex: 0,
        role: "listbox",
        "aria-multiselectable": true,
        "aria-label": "Pictures",
        onscroll: () => this.#draw(),
        onkeydown: (event) => this.#press(event) && event.preventDefault(),
      },
      this.#sheet,
    );
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  /** Pictures that stay keep their selection, and the keys move on to the next that stays. */
  show(pictures, { fromTop = false } = {}) {
    const places = new Map(pictures.map(({ id }, at) => [id, at]));
    const next = this.pictures.slice(this.#active).find(({ id }) => places.has(id));
    const last = Math.max(Math.min(this.#active, pictures.length - 1), 0);
    this.#anchor = this.#active = fromTop ? 0 : (places.get(next?.id) ?? last);
    this.pictures = pictures;
    if (fromTop) this.element.scrollTop = 0;
    this.select([...this.#selected].filter((id) => places.has(id)));
  }

  select(ids) {
    this.#selected = new Set(ids);
    this.#draw();
    this.onchange();
  }

  get selectedCount() {
    return this.#selected.size;
  }

  get active() {
    return this.pictures[this.#active];
  }

  /** What an action is for: the selected pictures, or else the one that the keys are at. */
  targets() {
    if (!this.#selected.size) return this.active ? [this.active] : [];
    return this.pictures.filter(({ id }) => this.#selected.has(id));
  }

  #layout() {
    const room = this.#sheet.clientWidth + GAP;
    const columns = Math.max(Math.floor(room / (LEAST_WIDTH + GAP)), 3);
    return { columns, across: room / columns, down: room / columns + CAPTION };
  }

  #draw() {
    const { columns, across, down } = this.#layout();
    const { scrollTop, clientHeight } = this.element;
    this.#sheet.style.height = `${Math.ceil(this.pictures.length / columns) * down}px`;
    const first = Math.max(Math.floor(scrollTop / down) - SPARE_ROWS, 0) * columns;
    const end = (Math.ceil((scrollTop + clientHeight) / down) + SPARE_ROWS) * columns;
    const shown = this.pictures.slice(first, end);
    this.#tiles = new Map(shown.map((it) => [it, this.#tiles.get(it) ?? this.#tile(it)]));
    shown.forEach((picture, offset) => {
      const [tile, at] = [this.#tiles.get(picture), first + offset];
      tile.style.width = `${across - GAP}px`;
      tile.style.translate = `${(at % columns) * across}px ${Math.floor(at / columns) * down}px`;
      tile.classList.toggle("active", at === this.#active);
      tile.ariaSelected = this.#selected.has(picture.id);
      tile.ariaPosInSet = at + 1;
      tile.ariaSetSize = this.pictures.length;
    });
    arrange(this.#sheet, [...this.#tiles.values()]);
    this.element.setAttribute("aria-activedescendant", this.active ? `tile-${this.active.id}` : "");
  }

  #tile(picture) {
    const onclick = (event) => {
      this.#moveTo(this.pictures.indexOf(picture), event.shiftKey);
      if (!event.shiftKey) this.#toggle();
    };
    const ondblclick = () => this.onopen(picture);
    return h(
      ".tile",
      { id: `tile-${picture.id}`, role: "option", onclick, ondblclick },
      thumbnail(picture),
      this.caption(picture),
    );
  }

  #toggle() {
    if (this.active && !this.#selected.delete(this.active.id)) this.#selected.add(this.active.id);
    this.select(this.#selected);
  }

  #moveTo(at, extend) {
    const range = () => {
      const [from, to] = [this.#anchor, this.#active].sort((a, b) => a - b);
      return this.pictures.slice(from, to + 1).map(({ id }) => id);
    };
    if (extend && this.#anchor !== this.#active) range().forEach((id) => this.#selected.delete(id));
    this.#active = Math.max(Math.min(at, this.pictures.length - 1), 0);
    if (!extend) this.#anchor = this.#active;
    const { columns, down } = this.#layout();
    const top = Math.floor(this.#active / columns) * down;
    const { scrollTop, clientHeight } = this.element;
    this.element.scrollTop = Math.max(Math.min(scrollTop, top), top + down + GAP - clientHeight);
    this.select(extend ? [...this.#selected, ...range()] : this.#selected);
  }

  /** True if the key was the grid's. */
  #press({ key, shiftKey, ctrlKey, metaKey, altKey }) {
    const { columns, down } = this.#layout();
    const page = columns * Math.max(Math.floor(this.element.clientHeight / down), 1);
    const step = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -columns,
      ArrowDown: columns,
      PageUp: -page,
      PageDown: page,
      Home: -Infinity,
      End: Infinity,
    }[key];
    if (altKey) return false;
    if (step) this.#moveTo(this.#active + step, shiftKey);
    else if (key === " ") this.#toggle();
    else if (key === "Escape") this.select([]);
    else if (key === "a" && (ctrlKey || metaKey)) this.select(this.pictures.map(({ id }) => id));
    else return false;
    return true;
  }
}
