// Undo. Ctrl+Z takes back what this tab did last, and History offers the steps of every tab.

import { button, h } from "../dom.js";
import { openDialog } from "./dialogs.js";
import { fail, toast } from "./messages.js";
import { inTurn, request } from "./outbox.js";
import { notify, store } from "./store.js";

const MOST_GESTURES = 30;
const byTask = new Map();

/**
 * One thing that the user did, such as a key or a drop, with the server's steps that it led to.
 * `onundo()` runs at the moment that it is taken back, and may give a promise to wait for.
 * `onkept()` follows if it stays in force after all.
 */
export class Gesture {
  isUndone = false;
  #place = -1; // that it had among this tab's, when it was taken back

  constructor(task, { steps = [], onundo, onkept, isUndo = false } = {}) {
    Object.assign(this, { task, steps, onundo, onkept, isUndo });
  }

  /** Makes it the one that Ctrl+Z takes back. */
  begin() {
    const others = gestures(this.task).filter((it) => it !== this);
    keep(this.task, [...others, this].slice(-MOST_GESTURES));
    return this;
  }

  add(step) {
    if (step && !this.steps.includes(step)) this.steps.push(step);
    keep(this.task, gestures(this.task));
  }

  /** Says what was done, with a button that takes it back. */
  tell(text) {
    const verb = this.isUndo ? "Bring back" : "Undo";
    const canUndo = this.steps.length > 0 && !this.isUndone;
    toast(text, canUndo && button(".link", verb, () => this.undo()));
  }

  undo() {
    if (this.isUndone) return;
    this.isUndone = true;
    this.#place = gestures(this.task).indexOf(this);
    forget(this.task, (it) => it === this);
    toast();
    let stopped = null;
    inTurn(async () => {
      await stopped;
      await this.#reverse().catch((error) => this.#refused(error));
    });
    stopped = this.onundo?.(); // only now, since it may ask which turn the undo has
  }

  async #reverse() {
    const { task, steps } = this;
    if (!steps.length)
      return toast("The last action changed nothing, or cannot be undone here. See History.");
    while (steps.length) {
      const rest = `/steps/${steps.at(-1)}/undo`;
      const done = await request(task, rest, { wait: false }, { method: "POST" });
      if (!done) return this.#restore();
      steps.pop();
      const isAlong = (step) => done.along.includes(step);
      forget(task, (it) => it.steps.length && it.steps.every(isAlong));
      // Undoing an upload deletes pictures. That is a step too, but Ctrl+Z goes on past it.
      const next = new Gesture(task, { steps: done.step ? [done.step] : [], isUndo: !this.isUndo });
      if (this.isUndo) next.begin();
      next.tell(done.text);
    }
  }

  #refused(error) {
    if (error.status === 404) return toast(error.message);
    this.#restore();
    fail({ what: "Undo", why: error.message });
  }

  /** It is still in force, so Ctrl+Z must not reach past it. */
  #restore() {
    this.isUndone = false;
    const own = [...gestures(this.task)];
    if (this.#place >= 0) own.splice(this.#place, 0, this);
    keep(this.task, own);
    this.onkept?.();
  }
}

export function gestures(task) {
  if (!byTask.has(task)) {
    const saved = JSON.parse(sessionStorage.getItem(`gestures ${task}`) ?? "[]");
    byTask.set(
      task,
      saved.map((steps) => new Gesture(task, { steps })),
    );
  }
  return byTask.get(task);
}

function keep(task, kept) {
  byTask.set(task, kept);
  sessionStorage.setItem(`gestures ${task}`, JSON.stringify(kept.map(({ steps }) => steps)));
  queueMicrotask(notify);
}

export function forget(task, isGone) {
  keep(
    task,
    gestures(task).filter((it) => !isGone(it)),
  );
}

export function undoLast() {
  const last = gestures(store.state.name).at(-1);
  if (last) last.undo();
  else toast("This tab has nothing to undo.");
}

export function showHistory() {
  const { name, steps } = store.state;
  const own = (step) => gestures(name).find((it) => it.steps.includes(step));
  const row = ({ step, text, is_undo: isUndo }, close) => {
    const undo = () => {
      close();
      (own(step) ?? new Gesture(name, { steps: [step], isUndo })).undo();
    };
    return h("li.row", h("span.spacer", text), button("", isUndo ? "Bring back" : "Undo", undo));
  };
  openDialog("History", (close) => [
    h("p.note", steps.length ? "From every tab, the latest first." : "Nothing to undo."),
    h(
      "ul.history",
      steps.map((step) => row(step, close)),
    ),
  ]);
}
