// The changes that a user makes to a task. Each can be undone, and says how it went.

import { count } from "../dom.js";
import { fail } from "./messages.js";
import { inTurn, request } from "./outbox.js";
import { Gesture } from "./undo.js";

/**
 * Gives the reply, or null if nothing was done. The server learns the change in the background.
 * `what` names it among the failures. Without that, a refusal is thrown.
 */
export function act(task, rest, body, { what, query = {}, onundo } = {}) {
  const gesture = new Gesture(task, { onundo }).begin();
  const again = () => gesture.isUndone || act(task, rest, body, { what, query });
  return inTurn(async () => {
    try {
      const done = await request(task, rest, { wait: false, ...query }, body);
      if (done) report(done, gesture, what);
      return done;
    } catch (error) {
      if (!what) throw error;
      const mayPass = error.isPassing || error.status >= 500;
      fail({ what, why: error.message, again: mayPass ? again : null });
      return null;
    }
  });
}

function report({ step, text, skipped, pictures, wasRepeated }, gesture, what) {
  gesture.add(step);
  gesture.tell(wasRepeated && !step ? "The reply was lost. History shows what was done." : text);
  const changed =
    skipped && `Passed over ${count(skipped, "picture")} that had been changed since.`;
  const why = changed || pictures?.find(({ error }) => error)?.error;
  if (why) fail({ what, why });
}

/** A label makes a class only if it was typed as a new one, or is a folder's name. */
export const meaning = (isNew) => (isNew ? { new: true } : { existing: true });

/** `pictures` are {id, label, to}; null is the inbox. */
export function move(task, pictures, { isNew = false, onundo } = {}) {
  const targets = new Set(pictures.map(({ to }) => (to === null ? "the inbox" : `“${to}”`)));
  const what = `Moving ${count(pictures.length, "picture")} to ${[...targets].join(", ")}`;
  const options = { what, query: meaning(isNew), onundo };
  return act(task, "/pictures/move", { json: { pictures } }, options);
}

export function remove(task, pictures, { onundo } = {}) {
  const what = `Deleting ${count(pictures.length, "picture")}`;
  return act(task, "/pictures/delete", { json: { pictures } }, { what, onundo });
}
