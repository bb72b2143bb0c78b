// Changes to a task, the message that follows each, and undo.

import { call } from "../api.js";
import { button, byId, count, fill, h } from "../dom.js";
import { openDialog } from "./dialogs.js";
import { place, refresh, route, store } from "./store.js";

const TOAST_MS = 7000;
let toastTimer;
let queue = Promise.resolve();
let unsent = 0;

export const isSending = () => unsent > 0;
export const whenSent = () => queue;

export function toast(text, step, task = place().task) {
  const undoing = step && button(".link", "Undo", () => undo(step, task));
  fill(byId("toasts"), h(".toast", h("span", text), undoing));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(byId("toasts")), TOAST_MS);
}

export function complain(error) {
  clearTimeout(toastTimer);
  const close = button(".link", "Close", () => fill(byId("toasts")));
  fill(byId("toasts"), h(".toast.failed", { role: "alert" }, h("span", error.message), close));
}

/** Requests go in the order that they were made. It gives the reply, or null after a refusal. */
export function send(rest, options, task = place().task) {
  unsent += 1;
  const sent = queue.then(() => call(route(rest, task), options)).then(
    (reply) => reply ?? {},
    (error) => (complain(error), null),
  );
  queue = sent.then(() => (unsent -= 1));
  return queue.then(refresh).then(() => sent);
}

/** As `send`, for a step that can be undone. The server learns it in the background. */
export async function act(rest, json, task = place().task) {
  const done = await send(`${rest}?wait=false`, { method: "POST", json }, task);
  if (done) announce(done, task);
  return done;
}

export function announce({ text, step, skipped }, task) {
  if (step) remember(task, step);
  const left = skipped ? `. ${count(skipped, "picture")} had been changed since, and stayed so.` : "";
  toast(text + left, step, task);
}

/** `pictures` are {id, label, to}. A label of null is the inbox. */
export const move = (pictures) => act("/pictures/move", { pictures });
export const remove = (pictures) => act("/pictures/delete", { pictures });

async function undo(step, task = place().task) {
  await act(`/steps/${step}/undo`, undefined, task);
  document.dispatchEvent(new Event("undone"));
}

// Ctrl+Z takes back only what this tab did, and never the work of another.
const ownSteps = (task) => JSON.parse(sessionStorage.getItem(`steps ${task}`) ?? "[]");

export function remember(task, step) {
  sessionStorage.setItem(`steps ${task}`, JSON.stringify([...ownSteps(task), step].slice(-100)));
}

export function lastOwnStep() {
  const own = ownSteps(place().task);
  return store.state?.steps.find(({ step }) => own.includes(step));
}

export async function undoLast() {
  await queue;
  await refresh();
  const last = lastOwnStep();
  if (last) await undo(last.step);
  else toast("This tab has nothing to undo.");
}

export function showHistory() {
  const { steps } = store.state;
  openDialog("History", (close) => [
    h("p.note", steps.length ? "From every tab, the latest first. Any one can be undone." : "Nothing to undo."),
    h("ul.history", steps.map(({ step, text }) =>
      h("li.row", h("span.spacer", text), button("", "Undo", () => (close(), undo(step)))))),
  ]);
}
