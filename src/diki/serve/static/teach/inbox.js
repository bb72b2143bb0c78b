// The view of the inbox. Its order is renewed after each round, but never where someone is working.

import { button, h, percent, redraw } from "../dom.js";
import { addButtons, into } from "./adding.js";
import { nameForm } from "./dialogs.js";
import { Labelling } from "./labelling.js";
import { Live } from "./live.js";
import { toast } from "./messages.js";
import { classNames, store } from "./store.js";
import { thumbnail } from "./thumbnails.js";

const ROUND = 20;
const AHEAD = 8; // pictures after the frame that a quick worker has already read
const COVERS = 4;

export function inboxView({ task }) {
  let labelled = []; // for each picture since it was sorted, the change that took it
  let isTouched = false;
  let isAsked = false; // to sort again
  let sortedFor = ""; // the classes
  let round = []; // what A selected last
  let group = null; // the one that is open

  const live = new Live(task, "/inbox", "Sorting…", receive);
  const accept = (pictures) => {
    if (pictures.some(({ label }) => label)) all.moveTo(pictures, (it) => it.label ?? undefined);
    else toast("There is no guess to accept. Give a class with L or a number.");
  };
  const all = new Labelling({
    live,
    label: null,
    caption,
    commands: [
      { text: "Accept guess", style: ".primary", key: "enter", shown: "Enter", on: accept },
      { text: `Select ${ROUND}`, key: "a", shown: "A", run: selectRound },
    ],
    onleave(pictures) {
      note(pictures);
      update();
    },
  });
  const { grid } = all;
  const [top, strangers, opened] = [h(".row"), h(".stack"), h(".stack.filling.opened")];
  const empty = h(
    ".dropzone.tall",
    h(
      "p",
      h("b", "Drop unlabelled photos here."),
      " They are sorted so that the most useful come first, each with a guess.",
    ),
  );
  const element = h(".stack.filling", top, live.status, strangers, empty, all.element, opened);
  all.element.addEventListener("pointerdown", () => (isTouched = true));

  function note(gone) {
    labelled = labelled.concat(gone.map(() => store.made));
  }

  /** From the frame on, or after the last round if that is still selected. */
  function selectRound() {
    const ids = (pictures) => pictures.map(({ id }) => id).join();
    const isAgain = round.length > 0 && ids(grid.selected) === ids(round);
    const start = isAgain ? grid.selected.at(-1) : (grid.framed ?? grid.pictures[grid.inView[0]]);
    // A guess at something that fits no class is not worth accepting in bulk.
    const rest = grid.pictures.slice(grid.pictures.indexOf(start) + isAgain).filter(fitsAClass);
    if (!rest.length) return toast("No more pictures have a guess that fits a class.");
    round = rest.slice(0, ROUND);
    grid.frame(round.at(-1)); // so that as many as fit are in view
    grid.frame(round[0]);
    grid.select(round);
  }

  /**
   * Takes a new order and new guesses. The pictures up to the frame keep their places, and so do
   * those that the user is about to act on, which also keep their guesses.
   */
  function receive({ pictures }) {
    const fresh = new Map(live.withChanges(pictures).map((it) => [it.id, it]));
    const { frameAt, selected } = grid;
    const unheard = labelled.filter((turn) => turn > live.answered);
    const isNewRound = isAsked || labelled.length - unheard.length >= ROUND;
    const isWorking = isTouched && !isAsked;
    const near = grid.pictures.slice(frameAt, frameAt + 1 + (isWorking ? AHEAD : 0));
    const read = new Set([...near, ...selected].filter(({ label }) => label));
    const isLooking = grid.inView[0] > 0 || selected.length || (isWorking && !isNewRound);
    const end = Math.max(frameAt + near.length, isLooking ? grid.inView[1] : 0);
    const held = (isAsked ? near : grid.pictures.slice(0, end)).map(({ id }) => id);
    for (const picture of read) if (fresh.has(picture.id)) fresh.set(picture.id, picture);
    const isFirst = !grid.pictures.length;
    grid.show([...new Set([...held, ...fresh.keys()])].flatMap((id) => fresh.get(id) ?? []));
    if (isAsked) grid.frame(grid.framed ?? grid.pictures[0]);
    if (isNewRound) labelled = unheard;
    isTouched &&= !isAsked;
    [isAsked, sortedFor] = [false, classNames().join()];
    draw();
    if (isFirst) all.resume();
  }

  function sortAgain() {
    isAsked = true;
    live.expire();
    update();
  }

  /** Guesses are neither shown nor accepted here: these pictures fit no class. */
  function open(pictures) {
    const form = nameForm({ label: "Name of the group", verb: "Make it a class" }, (name) => {
      if (!own.grid.selected.length) throw new Error("No picture is selected.");
      own.moveTo(own.grid.selected, () => name, true);
      close();
    });
    const field = form.querySelector("input");
    const name = () => (field.value.trim() ? form.requestSubmit() : field.focus());
    const own = new Labelling({
      live,
      label: null,
      commands: [{ text: "Name them", key: "enter", run: name }],
      onleave(gone) {
        grid.remove(gone);
        note(gone);
        if (!own.grid.pictures.length) close();
      },
      onreturn: show,
    });
    const hint = h("p.spacer", "Unselect any that do not belong, and name the rest.");
    function show() {
      opened.replaceChildren(h(".card.row", hint, form, button("", "Back", close)), own.element);
      group = own;
      draw();
      field.focus();
    }
    own.grid.show(pictures);
    own.grid.select(pictures);
    show();
  }

  function close() {
    group = null;
    opened.replaceChildren();
    isTouched = false;
    draw();
    all.focus();
  }

  function draw() {
    const { inbox } = store.state;
    const hasAny = grid.pictures.length > 0;
    empty.hidden = inbox > 0 || hasAny;
    all.element.hidden = strangers.hidden = Boolean(group) || !hasAny;
    (group ?? all).draw();
    redraw(top, [isAsked, inbox > 0], () => [
      h("h2", "Inbox"),
      h(
        "span.note.spacer.state",
        { role: "status" },
        isAsked ? "Sorting…" : inbox > 0 && "The most useful come first.",
      ),
      inbox > 0 && button("", "Sort again", sortAgain),
      addButtons("Pictures for the inbox", into(task, null), inbox ? "" : ".primary"),
    ]);
    const members = (ids) => ids.flatMap((id) => grid.find(id) ?? []);
    const groups = (live.value?.groups ?? []).map(members).filter((its) => its.length > 1);
    const facts = groups.map((its) => its.map(({ id }) => id));
    redraw(strangers, facts, () => groups.length > 0 && groupCards(groups, open));
  }

  /** Sorting takes seconds in a large inbox, so not every label asks for it. */
  function isWorthSorting() {
    const { inbox, waiting } = store.state;
    const lacksGuess = ({ label, error }) => label === undefined && !error;
    const isBlank = grid.pictures.slice(...grid.inView).some(lacksGuess);
    const isBehind = store.made === store.settled && inbox !== grid.pictures.length;
    if (!live.value || isAsked || labelled.length >= ROUND || sortedFor !== classNames().join())
      return true;
    if (waiting > ROUND && grid.pictures.length >= ROUND) return isBlank;
    return !isTouched || isBehind || grid.pictures.some(lacksGuess);
  }

  function update() {
    const names = new Set(classNames());
    const isVoid = ({ label }) => label && !names.has(label);
    if (grid.pictures.some(isVoid)) {
      grid.show(grid.pictures.map((it) => (isVoid(it) ? { id: it.id, image: it.image } : it)));
    }
    draw();
    if (isWorthSorting()) live.update();
  }

  function press(event) {
    const { key, ctrlKey, metaKey } = event;
    const isTyping = /^(\S|Backspace|Delete)$/u.test(key) && !ctrlKey && !metaKey;
    isTouched = true;
    // In a group, whatever is typed is part of its name, even after a click on a picture.
    if (group && isTyping) opened.querySelector("input").focus();
    else (group ?? all).press(event);
  }

  return { element, update, press, resume: () => (group ?? all).resume(), drop: into(task, null) };
}

const fitsAClass = ({ familiar, novelty }) => familiar && novelty <= 1;

function groupCards(groups, open) {
  return h(
    ".groups",
    h("p.note", "These look alike, and fit no class. A new one?"),
    groups.map((its) =>
      h(
        "button.group",
        { onclick: () => open(its) },
        its.slice(0, COVERS).map(thumbnail),
        h("span", `Name these ${its.length}`),
      ),
    ),
  );
}

function caption(picture) {
  const { label, score, error } = picture;
  if (error) return h("span.caption.bad", { title: error }, "Cannot be read");
  if (label === undefined) return h("span.caption.note", "No guess yet");
  if (label === null) return h("span.caption.warn", "Unknown");
  const isUnknown = !fitsAClass(picture);
  const title = isUnknown ? `Unlike the examples. Best guess: ${label}` : label;
  return [
    h(isUnknown ? "span.caption.guess.warn" : "span.caption.guess", { title }, label),
    h(isUnknown ? "span.score.new" : "span.score", isUnknown ? "new?" : percent(score)),
  ];
}
