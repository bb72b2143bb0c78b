// Changes to a task, the message that follows each, and undo.

import { call } from "../api.js";
import { button, byId, count, fill, h } from "../dom.js";
import { confirm, openDialog } from "./dialogs.js";
import { notify, place, refresh, route, store } from "./store.js";

const TOAST_MS = 7000;
const MOST_STEPS = 30;
const IRREVERSIBLE = 428;
let toastTimer;
let undoing = Promise.resolve();
let queue = Promise.resolve();
let unsent = 0;

export const isSending = () => unsent > 0;
export const whenSent = () => queue;

export function toast(text, step, task = place().task) {
  const back = step && button(".link", "Undo", () => undo(step, task));
  fill(byId("toasts"), h(".toast", h("span", text), back));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(byId("toasts")), TOAST_MS);
}

export function complain(error) {
  clearTimeout(toastTimer);
  const close = button(".link", "Close", () => fill(byId("toasts")));
  fill(byId("toasts"), h(".toast.failed", { role: "alert" }, h("span", error.message), close));
}

/**
 * Requests go in the order that they were made. It gives the reply, unless that is a refusal.
 * `onDone` gets the reply before the next request, or an undo, can start.
 */
export function send(rest, options, task = place().task, onDone = () => {}) {
  const attempt = async () => {
    try {
      return await call(route(rest, task), options);
    } catch (error) {
      if (error.status !== IRREVERSIBLE) throw error;
      if (!(await confirm("This cannot be undone", error.message, "Delete for good"))) return null;
      remember(task, null);
      return call(route(`${rest}&for_good=true`, task), options);
    }
  };
  unsent += 1;
  const sent = queue.then(attempt).catch(complain);
  queue = sent.then((done) => {
    unsent -= 1;
    if (done) onDone(done);
  });
  return queue.then(refresh).then(() => sent);
}

/** As `send`, for a step that can be undone. The server learns it in the background. */
export function act(rest, json, query = {}) {
  const { task } = place();
  const address = `${rest}?${new URLSearchParams({ wait: false, ...query })}`;
  return send(address, { json }, task, (done) => announce(done, task));
}

export function announce(done, task) {
  if (done.step) remember(task, done.step);
  tell(done, task);
}

function tell({ text, step, skipped }, task) {
  const left = skipped
    ? `. ${count(skipped, "picture")} had been changed since, and stayed so.`
    : "";
  toast(text + left, step, task);
}

/** `pictures` are {id, label, to}; null is the inbox. `isNew`: `to` was typed as a new class. */
export const move = (pictures, isNew = false) =>
  act("/pictures/move", { pictures }, { new: isNew });
export const remove = (pictures) => act("/pictures/delete", { pictures });

async function undo(step, task = place().task) {
  const done = await send(`/steps/${step}/undo?wait=false`, { method: "POST" }, task);
  if (!done) return;
  setOwnSteps(
    task,
    ownSteps(task).filter((own) => own !== step),
  );
  tell(done, task);
  notify();
  document.dispatchEvent(new Event("undone"));
}

// Ctrl+Z takes back only what this tab did. A null stands for something that it did for good.
export const ownSteps = (task) => JSON.parse(sessionStorage.getItem(`steps ${task}`) ?? "[]");
export const setOwnSteps = (task, steps) =>
  sessionStorage.setItem(`steps ${task}`, JSON.stringify(steps));

export function remember(task, step) {
  setOwnSteps(task, [...ownSteps(task).filter((own) => own !== step), step].slice(-MOST_STEPS));
  notify();
}

export function undoLast() {
  undoing = undoing.then(async () => {
    await queue;
    await refresh();
    const { task } = place();
    const own = ownSteps(task);
    if (store.state?.steps.some(({ step }) => step === own.at(-1))) return undo(own.at(-1));
    toast(
      own.length
        ? "The last action cannot be undone, or has been already."
        : "This tab has nothing to undo.",
    );
    setOwnSteps(task, own.slice(0, -1));
    notify();
  });
}

export function showHistory() {
  const { steps } = store.state;
  openDialog("History", (close) => [
    h(
      "p.note",
      steps.length
        ? "From every tab, the latest first. Any one can be undone."
        : "Nothing to undo.",
    ),
    h(
      "ul.history",
      steps.map(({ step, text }) =>
        h(
          "li.row",
          h("span.spacer", text),
          button("", "Undo", () => {
            close();
            undo(step);
          }),
        ),
      ),
    ),
  ]);
}
