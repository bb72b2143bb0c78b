// The page that only asks: any task, one task, or labels that are typed.

import { Answers } from "./answers.js";
import { call, formOf, showProblem, whenUnlocked } from "./api.js";
import { arrange, byId, fill, h, ignoreSecondClicks } from "./dom.js";
import { chooseFiles, watchDrops } from "./files.js";

const TYPING_PAUSE_MS = 400;
const task = byId("task");
const box = byId("labels"); // absent if the backbone reads no text

/** Commas and lines part them, except within double quotes. */
function labels() {
  const pieces = box?.value.match(/[^\S\n]*"[^"\n]+"|[^,，\n]+/g) ?? [];
  const texts = pieces.map((piece) => piece.trim().replace(/^"(.*)"$/, "$1")).filter(Boolean);
  return [...new Map(texts.map((text) => [text.toLowerCase(), text])).values()];
}

const answers = new Answers({
  async ask(file) {
    const label = labels();
    if (label.length === 1) throw new Error("One label always wins. Type at least two.");
    const form = formOf([file], label.length ? { label } : { task: task.value });
    return (await call("explain", { form }))[0];
  },
});

/** A chosen task that is gone stays chosen, so that no other answers in its place. */
async function listTasks() {
  try {
    const names = (await call("tasks")).filter(({ error }) => !error).map(({ name }) => name);
    const chosen = task.value;
    const isGone = chosen && !names.includes(chosen);
    const options = [...names, ...(isGone ? [chosen] : [])].map((name) => {
      const option =
        [...task.options].find(({ value }) => value === name) ?? new Option(name, name);
      option.text = names.includes(name) ? name : `${name} (removed)`;
      return option;
    });
    arrange(task, [task.options[0], ...options]);
    task.value = chosen;
    showProblem(isGone && new Error(`The task “${chosen}” has been removed. Choose another.`));
  } catch (error) {
    showProblem(error);
  }
}

function take(found) {
  listTasks();
  answers.add(found.map(({ file }) => file));
}

function askAgain() {
  keepQuestion();
  listTasks();
  answers.askAgain();
}

/** The history keeps the question, since Back would restore the fields without what they imply. */
function keepQuestion() {
  history.replaceState({ task: task.value, labels: box?.value }, "");
}

function restoreQuestion() {
  const { task: name, labels: text = "" } = history.state ?? {};
  if (name) task.append(new Option(name, name, false, true));
  if (box) box.value = text;
  if (box) showLabels();
}

function showLabels() {
  const typed = labels();
  task.disabled = typed.length > 0;
  fill(
    byId("parsed"),
    typed.map((label) => h("span.chip", label)),
    typed.length === 1 && "Add another to choose between.",
  );
}

let typing;
box?.addEventListener("input", () => {
  showLabels();
  keepQuestion();
  clearTimeout(typing);
  typing = setTimeout(askAgain, TYPING_PAUSE_MS);
});
task.onchange = askAgain;
byId("choose").onclick = () => chooseFiles(take);
byId("results").append(answers.element);
window.addEventListener("focus", listTasks);
watchDrops(() => take);
whenUnlocked(askAgain);
ignoreSecondClicks();
restoreQuestion();
listTasks();
