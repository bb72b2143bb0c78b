// Pictures to select, by pointer or keys. Only those in view exist, so thousands scroll smoothly.
//
// The frame and the selection belong to pictures, never to places. Only the user moves them.

import { arrange, h, redraw } from "../dom.js";
import { thumbnail } from "./thumbnails.js";

const LEAST_WIDTH = 112;
const GAP = 8;
const CAPTION = 38;
const SPARE_ROWS = 2;

export class Grid {
  pictures = [];
  #places = new Map(); // by id
  #selected = new Set(); // ids
  #framed = null; // the id that the keys are at
  #anchor = null; // the id at which a range starts
  #tiles = new Map(); // by id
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
      },
      this.#sheet,
    );
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  /** If the framed picture is not among these, none is framed. A first list starts at its top. */
  show(pictures) {
    if (!this.pictures.length) this.#framed = this.#anchor = pictures[0]?.id;
    this.pictures = pictures;
    this.#places = new Map(pictures.map(({ id }, at) => [id, at]));
    this.select(this.selected);
  }

  /** Takes pictures out, and the frame on to the next. It gives a function that puts all back. */
  remove(leaving) {
    const gone = new Set(leaving.map(({ id }) => id));
    const { framed, selected } = this;
    const places = this.pictures.flatMap((it, at) => (gone.has(it.id) ? [[at, it]] : []));
    const stays = ({ id }) => !gone.has(id);
    const next = framed && this.pictures.slice(this.frameAt).find(stays);
    this.show(this.pictures.filter(stays));
    this.frame(framed && (next ?? this.pictures.at(-1)));
    return () => {
      const pictures = this.pictures.filter(stays);
      for (const [at, picture] of places) pictures.splice(at, 0, picture);
      this.show(pictures);
      this.frame(framed);
      this.select(selected);
    };
  }

  select(pictures) {
    this.#selected = new Set(pictures.map(({ id }) => id));
    this.#draw();
    this.onchange();
  }

  /** Puts the frame on a picture, and scrolls as little as it takes to show it. */
  frame(picture) {
    this.#framed = this.#anchor = picture?.id;
    if (this.framed) {
      const { columns, down } = this.#layout();
      const top = Math.floor(this.frameAt / columns) * down;
      const { scrollTop, clientHeight } = this.element;
      this.element.scrollTop = Math.min(Math.max(scrollTop, top + down + GAP - clientHeight), top);
    }
    this.#draw();
    if (this.framed && !this.isInSight(this.framed)) {
      this.#tiles.get(this.#framed)?.scrollIntoView({ block: "nearest" });
    }
  }

  find(id) {
    return this.pictures[this.#places.get(id)];
  }

  get selected() {
    return this.pictures.filter(({ id }) => this.#selected.has(id));
  }

  get framed() {
    return this.find(this.#framed);
  }

  get frameAt() {
    return this.#places.get(this.#framed) ?? -1;
  }

  /** The places from the first picture that is mostly in view up to the last, which is left out. */
  get inView() {
    const { columns, down } = this.#layout();
    const { scrollTop, clientHeight } = this.element;
    return [scrollTop, scrollTop + clientHeight].map((y) => Math.round(y / down) * columns);
  }

  /** In a small window, the page around the grid scrolls too. */
  isInSight(picture) {
    const tile = this.#tiles.get(picture?.id)?.getBoundingClientRect();
    if (!tile) return false;
    const middle = tile.top + tile.height / 2;
    return [this.element, this.element.closest("main")].every((around) => {
      const { top, bottom } = around?.getBoundingClientRect() ?? {};
      return top < middle && middle < bottom;
    });
  }

  /** The framed picture, if it can be seen. Otherwise this only brings the frame into view. */
  framedInView() {
    if (this.isInSight(this.framed)) return this.framed;
    this.frame(this.framed ?? this.pictures[this.inView[0]]);
  }

  /** True if the key was the grid's. */
  press({ key, shiftKey, ctrlKey, metaKey, altKey }) {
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
    const isCommand = ctrlKey || metaKey;
    if (altKey || (metaKey && step)) return false; // those are Back and Forward
    if (step) this.#moveTo(this.framed ? this.frameAt + step : this.inView[0], shiftKey);
    else if (key === " ") this.#toggle(this.framedInView());
    else if (key === "Escape") this.select([]);
    else if (key.toLowerCase() === "a" && isCommand) this.select(this.pictures);
    else return false;
    return true;
  }

  #layout() {
    const room = this.#sheet.clientWidth + GAP;
    const columns = Math.max(Math.floor(room / (LEAST_WIDTH + GAP)), 3);
    return { columns, across: room / columns, down: room / columns + CAPTION };
  }

  #draw() {
    const { columns, across, down } = this.#layout();
    this.#sheet.style.height = `${Math.ceil(this.pictures.length / columns) * down}px`;
    const [top, end] = this.inView;
    const first = Math.max(top - SPARE_ROWS * columns, 0);
    const shown = this.pictures.slice(first, end + SPARE_ROWS * columns);
    this.#tiles = new Map(shown.map((it) => [it.id, this.#tiles.get(it.id) ?? this.#tile(it)]));
    shown.forEach((picture, offset) => {
      const [tile, at] = [this.#tiles.get(picture.id), first + offset];
      redraw(tile.lastChild, picture, () => this.caption(picture));
      tile.style.width = `${across - GAP}px`;
      tile.style.translate = `${(at % columns) * across}px ${Math.floor(at / columns) * down}px`;
      tile.classList.toggle("active", picture.id === this.#framed);
      tile.ariaSelected = this.#selected.has(picture.id);
      tile.ariaPosInSet = at + 1;
      tile.ariaSetSize = this.pictures.length;
    });
    arrange(this.#sheet, [...this.#tiles.values()]);
    this.element.setAttribute("aria-activedescendant", this.framed ? `tile-${this.#framed}` : "");
  }

  #tile(picture) {
    const onclick = ({ shiftKey, detail }) => {
      this.#moveTo(this.#places.get(picture.id), shiftKey);
      if (!shiftKey) this.#toggle(picture);
      if (detail === 2) this.onopen(picture);
    };
    const properties = { id: `tile-${picture.id}`, role: "option", "data-repeats": true, onclick };
    return h(".tile", properties, thumbnail(picture), h(""));
  }

  #toggle(picture) {
    if (picture && !this.#selected.delete(picture.id)) this.#selected.add(picture.id);
    this.select(this.selected);
  }

  #moveTo(at, extend) {
    const anchor = extend ? this.#places.get(this.#anchor) : undefined;
    const range = () => {
      const [from, to] = [anchor, this.frameAt].sort((a, b) => a - b);
      return this.pictures.slice(from, to + 1);
    };
    const isRun = anchor !== undefined && Boolean(this.framed);
    if (isRun && anchor !== this.frameAt) range().forEach(({ id }) => this.#selected.delete(id));
    this.frame(this.pictures[Math.max(Math.min(at, this.pictures.length - 1), 0)]);
    if (!isRun) return;
    this.#anchor = this.pictures[anchor].id;
    this.select([...this.selected, ...range()]);
  }
}
