// Changes go to the server in the order that they were made, and wait while it cannot be reached.

import { call } from "../api.js";
import { byId, count, fill, h } from "../dom.js";
import { confirm } from "./dialogs.js";
import { refresh, route, store, whenReachable } from "./store.js";

const TRIES = 3;
const SLOW_MS = 1500; // a line that came and went with each change would only shake the page
const IRREVERSIBLE = 428;
const status = h(".row.unsent", { role: "status" });
let queue = Promise.resolve();
let late = 0; // the changes up to this one were made a while ago
byId("activity").append(status);

/** Runs `work` after all that came before it, and then refreshes the page. */
export function inTurn(work) {
  const turn = ++store.made;
  setTimeout(() => {
    late = turn;
    draw();
  }, SLOW_MS);
  const done = queue.then(work).finally(() => {
    store.settled += 1;
    draw();
  });
  queue = done.catch(() => {});
  return done.finally(refresh);
}

/** Calls the server, and again whenever it is back, unless this one request keeps failing. */
export async function insist(task, rest, query, options) {
  for (let tries = 1; ; tries++) {
    try {
      const reply = await call(route(task, `${rest}?${new URLSearchParams(query)}`), options);
      return Object.assign(reply, { wasRepeated: tries > 1 });
    } catch (error) {
      if (!error.isPassing || tries === TRIES) throw error;
      await whenReachable();
    }
  }
}

/**
 * As `insist`, but it asks the user if the server wants to know whether to go further. It gives
 * null if they say no. The reply gets `along`, the later steps that they agreed to undo.
 */
export async function request(task, rest, query, options) {
  let [along, forGood] = [[], []];
  for (;;) {
    try {
      const all = [...Object.entries(query), ...forGood, ...along.map((it) => ["along", it])];
      return { ...(await insist(task, rest, all, options)), along };
    } catch (error) {
      if (error.status === IRREVERSIBLE) {
        if (!(await confirm("This cannot be undone", error.message, "Delete for good")))
          return null;
        forGood = [["for_good", true]];
      } else if (error.later) {
        if (!(await confirmLater(error.later))) return null;
        along = error.later.map(({ step }) => step);
      } else throw error;
    }
  }
}

function confirmLater(later) {
  const list = h(
    "ul.history",
    later.map(({ text }) => h("li", text)),
  );
  const text = "It can only be undone together with what was built on it since:";
  return confirm("Undo more?", [text, list], `Undo all ${later.length + 1}`);
}

function draw() {
  const unsent = store.made - store.settled;
  const text = `${count(unsent, "change")} not saved yet. Keep this page open.`;
  fill(status, store.settled < late && text);
}

window.addEventListener("beforeunload", (event) => {
  if (store.made > store.settled) event.preventDefault();
});
