// The teaching page: which task and which view are shown, and what surrounds them.

import { call, whenUnlocked } from "../api.js";
import { byId, fill, h, ignoreSecondClicks, redraw } from "../dom.js";
import { watchDrops } from "../files.js";
import { closeCamera } from "./camera.js";
import { checkView } from "./check.js";
import { classView } from "./class.js";
import { classesView } from "./classes.js";
import { closeDialogs, isDialogOpen, nameForm, openDialog } from "./dialogs.js";
import { inboxView } from "./inbox.js";
import { toast } from "./messages.js";
import { shipView, watchTraining } from "./ship.js";
import { address, go, keepFresh, notify, place, refresh, store, subscribe } from "./store.js";
import { currentAssessment, drawSummary } from "./summary.js";
import { tryView } from "./try.js";
import { forget, gestures, showHistory, undoLast } from "./undo.js";
import { drawUploads } from "./uploads.js";

// A view is {element, update()}. It may have press(event) for keys, resume() for when the user is
// back at it, and drop(target), which gives the function that takes the files.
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
let typedIn = null; // the field, if typing was the last thing that the user did
// Within a task these stay as they were left, so an undo still finds the view of its action.
const KEPT = ["class", "try", "inbox"];
const kept = new Map();

function draw() {
  const { bank, state, fault } = store;
  if (state && state.name !== place().task) return; // the address has changed, and a refresh follows
  drawHeader();
  byId("workspace").hidden = !state;
  byId("welcome").hidden = Boolean(state) || !bank || (bank.tasks.length > 0 && !fault);
  drawUploads();
  if (!state) {
    kept.clear();
    show(null, null);
    return redraw(byId("welcome"), fault?.message ?? "", () => welcome(fault));
  }
  const allowed = state.refusal ? WITHOUT_TEACHING : [...VIEWS.keys()];
  const name = allowed.includes(place().view) ? place().view : allowed[0];
  // Or the first tab's link would add a second entry for the same view, and Back would do nothing.
  if (name !== place().view) history.replaceState(null, "", address({ view: name }));
  const { label } = place();
  const key = JSON.stringify([state.name, name, label]);
  const isNew = key !== viewKey;
  if (isNew) show(key, kept.get(key) ?? VIEWS.get(name)({ task: state.name, label }));
  if (KEPT.includes(name)) kept.set(key, view);
  document.title = `${state.name} · diki`;
  drawTabs(name === "class" ? "classes" : name, allowed);
  const notices = [state.refusal, state.problem].filter(Boolean);
  redraw(byId("notices"), notices, () => notices.map((text) => h("p.banner", text)));
  drawSummary();
  watchTraining();
  view.update();
  if (isNew) view.resume?.();
}

function show(key, next) {
  if (key === viewKey) return;
  closeDialogs();
  [view, viewKey] = [next, key];
  fill(byId("view"), view?.element).parentElement.scrollTop = 0;
}

function drawHeader() {
  const [names, { task }] = [store.bank?.tasks ?? [], place()];
  byId("task").hidden = byId("new-task").hidden = !names.length;
  redraw(byId("task"), [names, task], () => [
    !names.includes(task) && h("option", { selected: true, disabled: true }, "Choose a task"),
    names.map((name) => new Option(name, name, false, name === task)),
  ]);
  const own = task ? gestures(task) : [];
  const last = store.state?.steps.find(({ step }) => own.at(-1)?.steps.includes(step));
  byId("undo").hidden = byId("history").hidden = !store.state || Boolean(store.state.refusal);
  Object.assign(byId("undo"), {
    disabled: !own.length,
    title: last ? `${last.text} (Ctrl+Z)` : "",
  });
}

function drawTabs(current, allowed) {
  const { state } = store;
  const isTraining = state.training.state === "running";
  const badges = {
    inbox: state.inbox,
    check: currentAssessment()?.likely_wrong,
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
    forget(made.name, () => true);
    go({ task: made.name });
    await refresh();
    document.querySelector("#view input")?.focus();
  });
}

byId("task").onchange = (event) => go({ task: event.target.value });
byId("new-task").onclick = () => openDialog("New task", taskForm);
byId("undo").onclick = undoLast;
byId("history").onclick = showHistory;
ignoreSecondClicks();
// What was clicked keeps no focus, or Enter and Space would go to it and not to the view.
document.addEventListener(
  "click",
  ({ detail, target }) => {
    if (detail && !target.closest("dialog, form")) target.closest("button, a, summary")?.blur();
  },
  true,
);
document.addEventListener("input", ({ target }) => (typedIn = target));
for (const other of ["submit", "drop", "pointerdown"]) {
  document.addEventListener(other, () => (typedIn = null), true);
}
document.addEventListener("keydown", (event) => {
  if (!view || isDialogOpen()) return;
  const { target, key, ctrlKey, metaKey, shiftKey, repeat } = event;
  const isField = target.matches("input, select");
  if (key.toLowerCase() === "z" && (ctrlKey || metaKey) && !shiftKey) {
    if (target.matches("input") && (target.value || target === typedIn)) return;
    event.preventDefault();
    if (!repeat) undoLast();
  } else if (key === "Escape" && target.closest(".camera")) closeCamera();
  else if (key === "Escape" && isField) target.blur();
  else if (!isField) view.press?.(event);
});
window.addEventListener("hashchange", () => {
  refresh();
  notify();
});
watchDrops((target) => {
  if (view?.drop && !isDialogOpen()) return view.drop(target);
  return () => toast(view ? "Drop pictures under Classes, Try or Inbox." : "Make a task first.");
});
whenUnlocked(refresh);
subscribe(draw);
keepFresh();
