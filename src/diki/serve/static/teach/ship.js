// The view for finishing a task: its branch, its downloads, and deleting it.

import { call } from "../api.js";
import { button, h, redraw } from "../dom.js";
import { complain, send } from "./actions.js";
import { confirm } from "./dialogs.js";
import { notify, route, store } from "./store.js";

const STAGES = {
  Waiting: "Waiting for other work to end",
  Reading: "Step 1 of 4: reading the pictures",
  "Trying changes": "Step 2 of 4: finding which changes to them are safe",
  Training: "Step 3 of 4: training",
  Measuring: "Step 4 of 4: measuring",
};
const downloading = new Set(); // routes

export function shipView() {
  const [downloads, branch, rest] = [1, 2, 3].map(() => h("section.card.stack"));

  function update() {
    const { name, learned, training, refusal } = store.state;
    branch.hidden = Boolean(refusal);
    redraw(downloads, [Boolean(learned), [...downloading]], () => drawDownloads(name, learned));
    redraw(branch, [training, store.state.branch], () => drawBranch(training, store.state.branch));
    redraw(rest, store.bank, () => drawRest(name, store.bank));
  }

  return { element: h(".stack", downloads, branch, rest), update };
}

function drawDownloads(name, learned) {
  const offer = (text, rest, file, note) => {
    const isBusy = downloading.has(route(rest));
    const control = button(
      "",
      isBusy ? "Preparing…" : text,
      () => isBusy || download(route(rest), file),
    );
    control.disabled = !learned;
    return h(".offer", control, h("span.note", note));
  };
  return [
    h("h2", "Download"),
    offer(
      "Task file",
      "/file",
      `${name}.safetensors`,
      "For another diki bank on the same model. It holds no pictures.",
    ),
    offer(
      "ONNX model",
      "/onnx",
      `${name}.onnx`,
      "Answers by itself, without diki. It takes a minute or two to prepare.",
    ),
    offer(
      "Small ONNX model",
      "/onnx?int8=true",
      `${name}-int8.onnx`,
      "A third of the size, with nearly the same answers.",
    ),
  ];
}

async function download(from, file) {
  downloading.add(from);
  notify();
  try {
    const href = URL.createObjectURL(await call(from, { as: "blob" }));
    h("a", { href, download: file }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    complain(error);
  }
  downloading.delete(from);
  notify();
}

function drawBranch({ state, stage, done, total, error, result }, hasBranch) {
  const about =
    "A branch is a small model tuned to your pictures. It helps with hard tasks, takes minutes " +
    "to train, and makes an answer about a fifth slower. It is kept only if it helps. " +
    "You can go on working meanwhile.";
  const progress = h("progress", {
    "aria-label": "Training",
    ...(total ? { value: done, max: total } : {}),
  });
  const isBusy = ["running", "cancelling"].includes(state);
  const outcome =
    error ??
    (state === "cancelled"
      ? "Cancelled. The task is as it was."
      : (result && outcomeOf(result)) || (hasBranch && "This task has a branch."));
  return [
    h("h2", "Train a branch"),
    h("p.note", about),
    h(
      ".row",
      isBusy
        ? [
            h("span", state === "cancelling" ? "Cancelling…" : (STAGES[stage] ?? stage)),
            progress,
            button("", "Cancel", () => send("/training", { method: "DELETE" })),
          ]
        : [
            button("", hasBranch ? "Train it again" : "Train", () =>
              send("/training", { method: "POST" }),
            ),
            hasBranch && button(".danger", "Remove the branch", removeBranch),
            h(error ? "span.bad" : "span", { role: "status" }, outcome),
          ],
    ),
  ];
}

function outcomeOf({ outcome, frozen_accuracy, trained_accuracy }) {
  const [without, withIt] = [frozen_accuracy, trained_accuracy].map(
    (share) => `${(100 * share).toFixed(1)}%`,
  );
  return {
    helped: `The branch took the accuracy from ${without} to ${withIt}.`,
    "no gain": `The branch did not help, and was not kept: ${withIt}, against ${without} without.`,
    "not needed": `Nothing was trained: the task is already right ${without} of the time.`,
    "too few images": "Nothing was trained: there are too few pictures to tell if it would help.",
  }[outcome];
}

async function removeBranch() {
  const text =
    "The task keeps its pictures and labels. To have a branch again, it must be trained anew.";
  if (await confirm("Remove the branch?", text, "Remove")) send("/branch", { method: "DELETE" });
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
  if (!(await send("", { method: "DELETE" }))) return;
  location.hash = "";
}
