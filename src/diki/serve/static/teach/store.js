// What the page knows of the server, kept fresh by asking again and again, and where the user is.

import { call, showProblem } from "../api.js";

const POLL_MS = 1000;
const listeners = [];

export const store = {
  bank: null, // the names of its tasks, and its quota
  state: null, // of the chosen task; null while it loads, or if it is gone
  assessment: null,
  fault: null, // why the chosen task cannot be shown
};

/** The address holds it, so that Back and Reload work: {task, view, label}. */
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const address = (to) => `#${new URLSearchParams({ task: place().task, ...to })}`;
export const go = (to) => (location.hash = address(to));
export const route = (rest = "", task = place().task) =>
  `teach/tasks/${encodeURIComponent(task)}${rest}`;
export const classNames = () => store.state?.classes.map(({ name }) => name) ?? [];
export const isNewClass = (name) => !classNames().includes(name);
export const versionOf = (state) => [state.version, state.learned].join();
export const subscribe = (listener) => listeners.push(listener);
export const notify = () => listeners.forEach((listener) => listener());

let shownTask;
let asked = 0;
let answered = 0;
let assessed = null;
let isAssessing = false;

export async function refresh() {
  const turn = ++asked;
  const { task } = place();
  if (task !== shownTask) {
    shownTask = task;
    assessed = null;
    Object.assign(store, { state: null, assessment: null, fault: null });
    notify();
  }
  try {
    const bank = await call("teach/tasks");
    const found = task && (await call(route("", task)).catch(unlessOffline));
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
    assess();
    notify();
  } catch (error) {
    showProblem(error);
  }
}

export async function keepFresh() {
  if (document.getElementById("token-form").hidden) await refresh();
  setTimeout(keepFresh, POLL_MS);
}

function unlessOffline(error) {
  if ([0, 401].includes(error.status)) throw error;
  return error;
}

/** One at a time, since it may take seconds on a large task. */
async function assess() {
  const { state } = store;
  const wanted = state && [state.name, versionOf(state)].join();
  if (!state || isAssessing || wanted === assessed) return;
  isAssessing = true;
  const found = await call(route("/assessment", state.name)).catch(() => null);
  isAssessing = false;
  if (found && store.state?.name === state.name) {
    store.assessment = found;
    assessed = wanted;
  }
  notify();
}
