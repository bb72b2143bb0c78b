// What the page knows of the server, kept fresh by asking again and again, and where the user is.

import { call, showProblem } from "../api.js";

const POLL_MS = 1000;
const PATIENCE_MS = 30_000;
const listeners = [];

export const store = {
  bank: null, // the names of its tasks, and its quota
  state: null, // of the chosen task; null while it loads, or if it is gone
  fault: null, // why the chosen task cannot be shown
  made: 0, // how many changes this tab has made
  settled: 0, // and how many of those the server has answered
};

/** The address holds it, so that Back and Reload work: {task, view, label}. */
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const address = (to) => `#${new URLSearchParams({ task: place().task, ...to })}`;
export const go = (to) => (location.hash = address(to));
export const route = (task, rest = "") => `teach/tasks/${encodeURIComponent(task)}${rest}`;
export const classNames = () => store.state?.classes.map(({ name }) => name) ?? [];
export const subscribe = (listener) => listeners.push(listener);
export const notify = () => listeners.forEach((listener) => listener());

let shownTask;
let asked = 0;
let answered = 0;
const waiting = [];

/** It resolves when the server next answers. */
export const whenReachable = () => new Promise((resolve) => waiting.push(resolve));

export async function refresh() {
  const turn = ++asked;
  const { task } = place();
  if (task !== shownTask) {
    shownTask = task;
    Object.assign(store, { state: null, fault: null });
    notify();
  }
  const signal = AbortSignal.timeout(PATIENCE_MS);
  let bank, found;
  try {
    bank = await call("teach/tasks", { signal });
    found = task && (await call(route(task), { signal }).catch(unlessPassing));
  } catch (error) {
    if (turn > answered) showProblem(error);
    return;
  }
  waiting.splice(0).forEach((resolve) => resolve());
  if (turn < answered || task !== place().task) return;
  answered = turn;
  const failed = found instanceof Error;
  Object.assign(store, {
    bank,
    state: failed ? null : found || null,
    fault: failed ? found : null,
  });
  if (!task && bank.tasks.length) location.replace(address({ task: bank.tasks[0] }));
  showProblem(null);
  notify();
}

export async function keepFresh() {
  try {
    if (document.getElementById("token-form").hidden) await refresh();
  } finally {
    setTimeout(keepFresh, POLL_MS);
  }
}

function unlessPassing(error) {
  if (error.isPassing) throw error;
  return error;
}
