// The teaching page: which task and which view are shown, and what surrounds them.

import { call, whenUnlocked } from "../api.js";
import { byId, fill, h, redraw } from "../dom.js";
import { watchDrops } from "../files.js";
import { ownSteps, setOwnSteps, showHistory, toast, undoLast } from "./actions.js";
import { checkView } from "./check.js";
import { classView } from "./class.js";
import { classesView } from "./classes.js";
import { nameForm, openDialog } from "./dialogs.js";
import { inboxView } from "./inbox.js";
import { shipView } from "./ship.js";
import { address, go, keepFresh, notify, place, refresh, store, subscribe } from "./store.js";
import { drawSummary } from "./summary.js";
import { tryView } from "./try.js";
import { drawActivity } from "./uploads.js";

// A view is {element, update()}, and perhaps drop(found, target) and undone().
const VIEWS = new Map(
  Object.entries({
    classes: classesView,
    class: classView,
    try: tryView,
    inbox: inboxView,
    check: checkView,
    ship: shipView,
  }),
);
const TABS = { classes: "Classes", try: "Try", inbox: "Inbox", check: "Check", ship: "Ship" };
const WITHOUT_TEACHING = ["try", "ship"];
let view = null;
let viewKey = null;

function draw() {
  const { bank, state, fault } = store;
  drawHeader();
  byId("workspace").hidden = !state;
  byId("welcome").hidden = Boolean(state) || !bank || (bank.tasks.length > 0 && !fault);
  if (!state) {
    view = viewKey = null;
    return redraw(byId("welcome"), fault?.message ?? "", () => welcome(fault));
  }
  const allowed = state.refusal ? WITHOUT_TEACHING : [...VIEWS.keys()];
  const name = allowed.includes(place().view) ? place().view : allowed[0];
  const key = JSON.stringify([state.name, name, place().label]);
  if (key !== viewKey) {
    [view, viewKey] = [VIEWS.get(name)(place()), key];
    fill(byId("view"), view.element);
    document.title = `${state.name} · diki`;
  }
  drawTabs(name === "class" ? "classes" : name, allowed);
  const notices = [state.refusal, state.problem].filter(Boolean);
  redraw(byId("notices"), notices, () => notices.map((text) => h("p.banner", text)));
  drawActivity();
  drawSummary();
  view.update();
}

function drawHeader() {
  const [names, { task }] = [store.bank?.tasks ?? [], place()];
  byId("task").hidden = byId("new-task").hidden = !names.length;
  redraw(byId("task"), [names, task], () => [
    !names.includes(task) && h("option", { selected: true, disabled: true }, "Choose a task"),
    names.map((name) => new Option(name, name, false, name === task)),
  ]);
  const own = ownSteps(task);
  const last = store.state?.steps.find(({ step }) => step === own.at(-1));
  byId("undo").hidden = byId("history").hidden = !store.state || Boolean(store.state.refusal);
  Object.assign(byId("undo"), {
    disabled: !own.length,
    title: last ? `${last.text} (Ctrl+Z)` : "",
  });
}

function drawTabs(current, allowed) {
  const { state, assessment } = store;
  const isTraining = state.training.state === "running";
  const badges = {
    inbox: state.inbox,
    check: assessment?.likely_wrong,
    ship: isTraining && "training",
  };
  redraw(byId("tabs"), [state.name, current, allowed, badges], () =>
    Object.entries(TABS)
      .filter(([name]) => allowed.includes(name))
      .map(([name, text]) =>
        h(
          "a",
          { href: address({ view: name }), "aria-current": name === current && "page" },
          text,
          Boolean(badges[name]) && h("span.chip", badges[name].toLocaleString("en")),
        ),
      ),
  );
}

function welcome(fault) {
  const isDamaged = fault && fault.status !== 404;
  return [
    fault &&
      h(
        "p.banner",
        { role: "alert" },
        isDamaged
          ? fault.message
          : `The task “${place().task}” is gone. Choose another above, or make a new one.`,
      ),
    h(
      "section.card.stack.first",
      h("h2", "Teach it to sort your pictures"),
      h(
        "p",
        "Name a task, add its classes, and drop some photos on each. Ten are a good start. " +
          "It learns as they come, and the pictures stay on the server's own disk.",
      ),
      taskForm(() => {}),
    ),
  ];
}

function taskForm(close) {
  const options = {
    label: "Task name",
    verb: "Make the task",
    placeholder: "Such as “weld seams”",
    autofocus: true,
  };
  return nameForm(options, async (name) => {
    const made = await call("teach/tasks", { json: { name } });
    close();
    setOwnSteps(made.name, []);
    go({ task: made.name });
    await refresh();
    document.querySelector("#view input")?.focus();
  });
}

byId("task").onchange = (event) => go({ task: event.target.value });
byId("new-task").onclick = () => openDialog("New task", taskForm);
byId("undo").onclick = undoLast;
byId("history").onclick = showHistory;
document.addEventListener("undone", () => view?.undone?.());
document.addEventListener("keydown", (event) => {
  const isUndo = event.key === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey;
  const isTyping = event.target.matches("input") && event.target.value;
  if (!isUndo || isTyping || !store.state || document.querySelector("dialog")) return;
  event.preventDefault();
  if (!event.repeat) undoLast();
});
window.addEventListener("hashchange", () => {
  refresh();
  notify();
});
watchDrops((found, target) => {
  if (view?.drop) view.drop(found, target);
  else toast(view ? "Drop pictures under Classes, Try or Inbox." : "Make a task first.");
});
whenUnlocked(refresh);
subscribe(draw);
keepFresh();
