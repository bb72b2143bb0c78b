// Sending pictures a few at a time, and showing what is left to send and to learn.

import { faultOf, formOf } from "../api.js";
import { button, byId, count, h, redraw } from "../dom.js";
import { meaning } from "./actions.js";
import { fail, toast } from "./messages.js";
import { insist } from "./outbox.js";
import { refresh, store } from "./store.js";
import { Gesture } from "./undo.js";

const FILES_AT_ONCE = 16;
const BYTES_AT_ONCE = 16 * 2 ** 20;
const GENERAL = [0, 401, 409, 413]; // refusals that the rest of an upload would get too

let queue = []; // of {file, label, isNew, upload}
let inFlight = [];
let underWay = null;
let sent = 0;
let mostWaiting = 0;
const sending = h(".row");
const learning = h(".row");
byId("activity").append(sending, learning);

/** A drop, or a burst of the camera. It is undone as a whole, even while it is being sent. */
export class Upload {
  arrived = 0;
  known = 0;
  made = new Set(); // the new classes that are there by now, and may since have been renamed

  constructor(task) {
    this.task = task;
    const isOwn = (job) => job.upload === this;
    let rest = [];
    const onundo = () => {
      rest = queue.filter(isOwn);
      return stopUploads(isOwn);
    };
    const onkept = () => rest.length > 0 && this.add(rest);
    this.gesture = new Gesture(task, { onundo, onkept }).begin();
  }

  /** `pictures` are {file, label, isNew}. A label of null is the inbox. */
  add(pictures) {
    if (this.gesture.isUndone) return;
    if (!pictures.length) return toast("There were no pictures in that.");
    this.gesture.begin();
    queue = queue.concat(pictures.map((picture) => ({ ...picture, upload: this })));
    drawUploads();
    if (!inFlight.length) sendAll();
  }

  fail(jobs, why) {
    this.again ??= (failures) => new Upload(this.task).add(failures.map(({ job }) => job));
    fail(jobs.map((job) => ({ what: job.file.name, why, again: this.again, job })));
  }

  conclude() {
    const { arrived, known, text, gesture } = this;
    const had = `${count(known, "picture")} ${known === 1 ? "was" : "were"} already here`;
    if (arrived && !gesture.isUndone) gesture.tell([text, known && had].filter(Boolean).join(". "));
  }
}

/** Drops the jobs that are picked, and waits for those that are under way. */
export async function stopUploads(isPicked) {
  const stopped = new Set(queue.filter(isPicked).map(({ upload }) => upload));
  queue = queue.filter((job) => !isPicked(job));
  stopped.forEach((upload) => upload.conclude());
  drawUploads();
  if (inFlight.some(isPicked)) await underWay;
}

export function drawUploads() {
  const left = queue.length + inFlight.length;
  redraw(
    sending,
    [sent, left],
    () =>
      left > 0 && [
        h("span", `Sending: ${count(left, "picture")} left`),
        h("progress", { value: sent, max: sent + left, "aria-label": "Sent" }),
        button(".link", "Stop", () => stopUploads(() => true)),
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
}

async function sendAll() {
  while (queue.length) {
    inFlight = nextBatch();
    const [{ upload }] = inFlight;
    await (underWay = send(inFlight));
    sent += inFlight.length;
    if (!queue.some((job) => job.upload === upload)) upload.conclude();
    await refresh();
    inFlight = [];
    drawUploads();
  }
  sent = 0;
}

function nextBatch() {
  const [first] = queue;
  let bytes = 0;
  const end = queue.findIndex((job, at) => {
    bytes += job.file.size;
    const isFull = at >= FILES_AT_ONCE || bytes > BYTES_AT_ONCE;
    return at > 0 && (isFull || job.label !== first.label || job.upload !== first.upload);
  });
  return queue.splice(0, end < 0 ? queue.length : end);
}

async function send(batch) {
  const [{ upload, label, isNew }] = batch;
  const faults = await Promise.all(batch.map(({ file }) => faultOf(file)));
  faults.forEach((fault, at) => fault && upload.fail([batch[at]], fault));
  const jobs = batch.filter((_, at) => !faults[at]);
  if (!jobs.length) return;
  try {
    const files = jobs.map(({ file }) => file);
    const form = formOf(files, { label, step: upload.gesture.steps.at(-1) });
    const query = { wait: false, ...meaning(isNew && !upload.made.has(label)) };
    const done = await insist(upload.task, "/pictures", query, { form });
    done.pictures.forEach(({ error, known }, at) => {
      if (error) return upload.fail([jobs[at]], error);
      upload.arrived += 1;
      upload.known += known;
      upload.made.add(label);
    });
    upload.gesture.add(done.step);
    if (done.step) upload.text = done.text;
  } catch (error) {
    const isAlike = (job) =>
      job.upload === upload &&
      (GENERAL.includes(error.status) || (error.status === 404 && job.label === label));
    upload.fail([...jobs, ...queue.filter(isAlike)], error.message);
    queue = queue.filter((job) => !isAlike(job));
  }
}

window.addEventListener("beforeunload", (event) => {
  if (inFlight.length) event.preventDefault();
});
