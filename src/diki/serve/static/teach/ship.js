// The view for finishing a task: its branch, its downloads, its versions, and deleting it.

import { call } from "../api.js";
import { button, count, h, redraw } from "../dom.js";
import { confirm } from "./dialogs.js";
import { Live } from "./live.js";
import { fail, toast } from "./messages.js";
import { notify, place, refresh, route, store } from "./store.js";
import { currentAssessment } from "./summary.js";

const STAGES = {
  Waiting: "Waiting for other work to end",
  Reading: "Step 1 of 4: reading the pictures",
  "Trying changes": "Step 2 of 4: finding which changes to them are safe",
  Training: "Step 3 of 4: training",
  Measuring: "Step 4 of 4: measuring",
};
const GAINS = {
  much: "Training is likely to pay: it gains most where over a tenth of the answers are wrong.",
  little: "Training may gain a point or two. The task is already right nine times in ten.",
  nothing: "Training would not pay: the task is nearly always right.",
};
const OFFERS = [
  [
    "File for sharing",
    "/file?sharing=true",
    "-shared.safetensors",
    "Answers in diki by itself. It has no pictures or file names, but it does hold features of " +
      "examples, which hint at what they show.",
  ],
  [
    "Task file",
    "/file",
    ".safetensors",
    "To teach further in another bank. It holds every example's features and file name.",
  ],
  [
    "ONNX model",
    "/onnx",
    ".onnx",
    "Answers by itself, without diki. It takes a minute or two to prepare.",
  ],
  [
    "Small ONNX model",
    "/onnx?int8=true",
    "-int8.onnx",
    "A third of the size, with nearly the same answers.",
  ],
];
const downloading = new Set(); // routes
const inTraining = new Set(); // tasks
const exactly = (share) => `${(100 * share).toFixed(1)}%`;

export function shipView({ task }) {
  const [branch, downloads, versions, rest] = [1, 2, 3, 4].map(() => h("section.card.stack"));
  const live = new Live(task, "/versions", "Loading…");

  function update() {
    const { learned, training, refusal, branch: hasBranch } = store.state;
    const outlook = outlookOf(currentAssessment(), hasBranch);
    live.update();
    branch.hidden = Boolean(refusal);
    redraw(branch, [training, hasBranch, outlook], () =>
      drawBranch(task, training, hasBranch, outlook),
    );
    redraw(downloads, [Boolean(learned), [...downloading]], () => drawDownloads(task, learned));
    redraw(versions, live.value, () => [
      h("h2", "Versions"),
      live.status,
      drawVersions(live.value),
    ]);
    redraw(rest, store.bank, () => drawRest(task, store.bank));
  }

  return { element: h(".stack", branch, downloads, versions, rest), update };
}

/** A training takes minutes, so its end is told in whichever view the user is by then. */
export function watchTraining() {
  const { name, training } = store.state;
  if (training.state === "running") inTraining.add(name);
  else if (inTraining.delete(name)) {
    if (training.error) fail({ what: `Training “${name}”`, why: training.error });
    else if (training.result && place().view !== "ship") toast(outcomeOf(training.result));
  }
}

/** For what is not a step of the history. It gives the reply, or nothing if that is a refusal. */
async function command(what, task, rest, method) {
  const failed = (error) => fail({ what, why: error.message });
  const reply = await call(route(task, rest), { method }).catch(failed);
  await refresh();
  return reply;
}

function drawDownloads(task, learned) {
  const offer = ([text, rest, ending, note]) => {
    const isBusy = downloading.has(route(task, rest));
    const control = button(
      "",
      isBusy ? "Preparing…" : text,
      () => isBusy || download(route(task, rest), task + ending),
    );
    control.disabled = !learned;
    return h(".offer", control, h("span.note", note));
  };
  return [h("h2", "Download"), OFFERS.map(offer)];
}

async function download(from, file) {
  downloading.add(from);
  notify();
  try {
    const href = URL.createObjectURL(await call(from, { as: "blob" }));
    h("a", { href, download: file }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    fail({ what: `Downloading ${file}`, why: error.message, again: () => download(from, file) });
  }
  downloading.delete(from);
  notify();
}

function drawVersions(versions) {
  const when = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
  const row = ({ version, date, change, accuracy, images, current }) => {
    const facts = [
      when.format(new Date(date)),
      images !== null && count(images, "picture"),
      accuracy !== null && `accuracy ${exactly(accuracy)}`,
    ];
    return h(
      "li",
      h(
        "p.row",
        h("code", version),
        current && h("span.chip", "in use"),
        h("span.note", facts.filter(Boolean).join(" · ")),
      ),
      h("p", change),
    );
  };
  if (!versions?.length) return versions && h("p.note", "Nothing has been learned yet.");
  const how = ["To return to one, run ", h("code", "diki undo BANK TASK --to VERSION"), "."];
  return [h("ul.history.versions", versions.map(row)), h("p.note", how)];
}

/** What the branch gains now, or what one may gain. */
function outlookOf(assessment, hasBranch) {
  const { accuracy, frozen_accuracy, training_gain } = assessment ?? {};
  if (!hasBranch && accuracy === null) return "There are too few pictures to tell if it would pay.";
  if (!hasBranch) return GAINS[training_gain];
  if (typeof frozen_accuracy !== "number") return "This task has a branch.";
  return `The branch takes the accuracy from ${exactly(frozen_accuracy)} to ${exactly(accuracy)}.`;
}

function drawBranch(task, training, hasBranch, outlook) {
  const { state, stage, done, total, error, result, outdated } = training;
  const about =
    "A branch is a small model tuned to your pictures. It takes minutes to train, and makes an " +
    "answer about a fifth slower. It is kept only if it helps. You can go on working meanwhile.";
  const progress = h("progress", {
    "aria-label": "Training",
    ...(total ? { value: done, max: total } : {}),
  });
  const cancel = () => command("Cancelling the training", task, "/training", "DELETE");
  const train = () => command("Training", task, "/training", "POST");
  const cancelled = state === "cancelled" && "Cancelled. The task is as it was.";
  const outcome = !outdated && (error || cancelled || (result && outcomeOf(result)));
  return [
    h("h2", "Train a branch"),
    h("p.note", about),
    h(
      ".row",
      ["running", "cancelling"].includes(state)
        ? [
            h("span", state === "cancelling" ? "Cancelling…" : (STAGES[stage] ?? stage)),
            progress,
            button("", "Cancel", cancel),
          ]
        : [
            button("", hasBranch ? "Train it again" : "Train", train),
            hasBranch && button(".danger", "Remove the branch", () => removeBranch(task)),
            h(outcome && error ? "span.bad" : "span", { role: "status" }, outcome || outlook),
          ],
    ),
  ];
}

function outcomeOf({ outcome, frozen_accuracy, trained_accuracy }) {
  const [without, withIt] = [frozen_accuracy, trained_accuracy].map(exactly);
  return {
    helped: `The branch took the accuracy from ${without} to ${withIt}.`,
    "no gain": `The branch did not help, and was not kept: ${withIt}, against ${without} without.`,
    "not needed": `Nothing was trained: the task is already right ${without} of the time.`,
    "too few images": "Nothing was trained: there are too few pictures to tell if it would help.",
  }[outcome];
}

async function removeBranch(task) {
  const text =
    "The task keeps its pictures and labels. To have a branch again, it must be trained anew.";
  if (!(await confirm("Remove the branch?", text, "Remove"))) return;
  command("Removing the branch", task, "/branch", "DELETE");
}

function drawRest(name, { used, quota }) {
  const size = (bytes) =>
    bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${+(bytes / 1e9).toFixed(1)} GB`;
  return [
    h("h2", "This bank"),
    h("p", `Uploaded pictures take ${size(used)} of the ${size(quota)} allowed.`),
    h(
      "p",
      h("a", { href: "ask" }, "Ask all its tasks at once"),
      " · ",
      h("a", { href: "docs" }, "Routes for programs"),
    ),
    h(
      ".row",
      button(".danger", "Delete this task", () => deleteTask(name)),
    ),
  ];
}

async function deleteTask(name) {
  const text =
    "All that it has learned and all its uploaded pictures will be deleted. This cannot be undone.";
  if (!(await confirm(`Delete “${name}”?`, text, "Delete for good"))) return;
  const done = await command(`Deleting “${name}”`, name, "", "DELETE");
  if (done && place().task === name) location.replace("#");
}
