// Sending pictures a few at a time, and showing what is left to send and to learn, and what failed.

import { call, faultOf, formOf } from "../api.js";
import { button, byId, count, h, redraw } from "../dom.js";
import { announce, isSending, remember, toast } from "./actions.js";
import { place, refresh, route, store } from "./store.js";

const FILES_AT_ONCE = 16;
const BYTES_AT_ONCE = 16 * 2 ** 20;
const FAILURES_SHOWN = 200;

let queue = []; // of {file, label, drop}; a drop is one gesture, and so one step to undo
let failures = [];
let sent = 0;
let inFlight = 0;
let underWay = null;
let mostWaiting = 0;
const sending = h(".row");
const learning = h(".row");
const failed = h(".stack");
byId("activity").append(sending, learning, failed);

/** `pictures` are {file, label}; null is the inbox. `isNew`: it was typed as a new class. */
export function upload(pictures, isNew = false) {
  if (!pictures.length) return toast("There were no files in that.");
  const drop = { task: place().task, known: 0, arrived: 0, isNew };
  enqueue(pictures.map((picture) => ({ ...picture, drop })));
}

/** For a class that is about to be deleted. It waits for the pictures that are under way. */
export async function stopUploads(label) {
  queue = queue.filter((job) => job.drop.task !== place().task || job.label !== label);
  await underWay;
}

export function drawActivity() {
  const left = queue.length + inFlight;
  redraw(
    sending,
    [sent, left],
    () =>
      left > 0 && [
        h("span", `Sending: ${count(left, "picture")} left`),
        h("progress", { value: sent, max: sent + left, "aria-label": "Sent" }),
        button(".link", "Stop", () => {
          queue = [];
          drawActivity();
        }),
      ],
  );
  const waiting = store.state?.waiting ?? 0;
  mostWaiting = waiting && Math.max(mostWaiting, waiting);
  // A few are learned within a moment, and a bar that came and went would only shake the page.
  redraw(
    learning,
    [waiting, mostWaiting],
    () =>
      mostWaiting > FILES_AT_ONCE * 2 && [
        h("span", `Learning: ${count(waiting, "picture")} left`),
        h("progress", { value: mostWaiting - waiting, max: mostWaiting, "aria-label": "Learned" }),
      ],
  );
  redraw(
    failed,
    failures.length,
    () =>
      failures.length > 0 &&
      h(
        ".card.failures",
        { role: "alert" },
        h(
          ".row",
          h("b.bad.spacer", `${count(failures.length, "file")} could not be added`),
          button("", "Try again", () => enqueue(failures.splice(0))),
          button("", "Dismiss", () => {
            failures = [];
            drawActivity();
          }),
        ),
        h(
          "ul",
          failures
            .slice(0, FAILURES_SHOWN)
            .map(({ file, error }) => h("li", h("b", file.name), `: ${error}`)),
          failures.length > FAILURES_SHOWN &&
            h("li", `and ${failures.length - FAILURES_SHOWN} more`),
        ),
      ),
  );
}

async function enqueue(jobs) {
  queue = queue.concat(jobs);
  drawActivity();
  if (inFlight) return;
  while (queue.length) {
    const batch = nextBatch();
    inFlight = batch.length;
    underWay = send(batch);
    await underWay;
    sent += inFlight;
    const { drop } = batch[0];
    if (drop.arrived && !queue.some((job) => job.drop === drop)) conclude(drop, batch[0].label);
    await refresh();
    inFlight = 0;
    drawActivity();
  }
  sent = 0;
}

function nextBatch() {
  const [first] = queue;
  let bytes = 0;
  const end = queue.findIndex((job, at) => {
    bytes += job.file.size;
    const isFull = at >= FILES_AT_ONCE || bytes > BYTES_AT_ONCE;
    return at > 0 && (isFull || job.label !== first.label || job.drop !== first.drop);
  });
  return queue.splice(0, end < 0 ? queue.length : end);
}

async function send(batch) {
  const { drop, label } = batch[0];
  const faults = await Promise.all(batch.map(({ file }) => faultOf(file)));
  faults.forEach((fault, at) => fault && fail(batch[at], fault));
  const jobs = batch.filter((_, at) => !faults[at]);
  if (!jobs.length) return;
  try {
    const form = formOf(
      jobs.map(({ file }) => file),
      { label, step: drop.step },
    );
    const done = await call(
      route(`/pictures?wait=false&new=${drop.isNew && !drop.step}`, drop.task),
      { form },
    );
    done.pictures.forEach(({ error, known }, at) => {
      if (error) return fail(jobs[at], error);
      drop.arrived += 1;
      drop.known += known;
    });
    if (done.step) {
      Object.assign(drop, { step: done.step, text: done.text });
      remember(drop.task, done.step);
    }
  } catch (error) {
    const isGeneral = [0, 401, 404, 413].includes(error.status); // the rest would fail alike
    const rest = isGeneral ? queue.filter((job) => job.drop === drop) : [];
    if (isGeneral) queue = queue.filter((job) => job.drop !== drop);
    for (const job of [...jobs, ...rest]) fail(job, error.message);
  }
}

function fail(job, error) {
  failures.push({ ...job, error });
}

function conclude({ task, step, text, known }, label) {
  const had =
    known > 0 &&
    `${count(known, "picture")} ${known === 1 ? "was" : "were"} already here` +
      (label ? `, and now ${known === 1 ? "has" : "have"} this class` : "");
  announce({ step, text: [text, had].filter(Boolean).join(". ") }, task);
}

window.addEventListener("beforeunload", (event) => {
  if (inFlight || isSending()) event.preventDefault();
});
