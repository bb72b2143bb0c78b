// The view of the inbox. Its order holds still while someone works, and is renewed after a round.

import { call } from "../api.js";
import { button, h, percent, redraw } from "../dom.js";
import { complain, isSending, whenSent } from "./actions.js";
import { addButtons, into } from "./adding.js";
import { nameForm } from "./dialogs.js";
import { Labelling } from "./labelling.js";
import { classNames, route, store, versionOf } from "./store.js";
import { thumbnail } from "./thumbnails.js";

const ROUND = 20;
const COVERS = 4;

export function inboxView() {
  let pictures = [];
  let groups = []; // of ids
  let group = null; // the one that is open
  let sortedAt = null; // the version of the task
  let labelled = 0; // since then
  let isTouched = false;
  let isSorting = false;
  let isFetching = false;

  // A guess at something that fits no class is not worth accepting in bulk.
  const selectRound = () =>
    grid.select(
      grid.pictures
        .filter(fitsAClass)
        .slice(0, ROUND)
        .map(({ id }) => id),
    );
  const labelling = new Labelling({
    label: null,
    caption,
    commands: [
      {
        text: "Accept guess",
        style: ".primary",
        key: "enter",
        shown: "Enter",
        run: () => labelling.moveTo((it) => it.label),
      },
      { text: `Select ${ROUND}`, key: "a", shown: "A", run: selectRound },
    ],
    onleave,
  });
  const { grid } = labelling;
  const top = h(".row");
  const strangers = h(".stack");
  const empty = h(
    ".dropzone.tall",
    h(
      "p",
      h("b", "Drop unlabelled photos here."),
      " They are sorted so that the most useful come first, each with a guess.",
    ),
  );
  const element = h(".stack.filling", top, strangers, empty, labelling.element);
  for (const touch of ["keydown", "pointerdown", "wheel"]) {
    labelling.element.addEventListener(touch, () => (isTouched = true), { passive: true });
  }

  async function onleave(left, sent) {
    const gone = new Set(left.map(({ id }) => id));
    const wasGroup = group && !grid.pictures.length;
    pictures = pictures.filter(({ id }) => !gone.has(id));
    labelled += left.length;
    if (labelled >= ROUND || wasGroup || !pictures.length) return sort();
    const done = await sent;
    if (!done || done.skipped) sort();
  }

  async function sort() {
    if (isSorting) return;
    labelling.element.ariaBusy = isSorting = true;
    if (store.state) draw();
    try {
      await whenSent();
      const version = versionOf(store.state);
      ({ pictures, groups } = await call(route("/inbox")));
      sortedAt = version;
      labelled = 0;
      isTouched = false;
      open(null);
    } catch (error) {
      sortedAt = store.state && versionOf(store.state);
      if (element.isConnected) complain(error);
    }
    labelling.element.ariaBusy = isSorting = false;
    if (!store.state) return;
    draw();
    takeFocus();
  }

  /** The keys go on working, and whoever uses them keeps the order that they saw. */
  async function sortQuietly() {
    if (isFetching) return;
    isFetching = true;
    const [version, before] = [versionOf(store.state), pictures];
    const found = await call(route("/inbox")).catch(() => null);
    isFetching = false;
    if (!found || isTouched || pictures !== before || !element.isConnected) return;
    ({ pictures, groups } = found);
    sortedAt = version;
    open(null);
    takeFocus();
  }

  function takeFocus() {
    if (document.activeElement.matches("body, #tabs a"))
      grid.element.focus({ preventScroll: true });
  }

  function open(ids) {
    group = ids;
    isTouched ||= Boolean(ids);
    grid.show(ids ? members(ids) : pictures, { fromTop: true });
    grid.select(ids ? members(ids).map(({ id }) => id) : []);
    draw();
    if (ids) strangers.querySelector("input").focus();
  }

  function members(ids) {
    const byId = new Map(pictures.map((picture) => [picture.id, picture]));
    return ids.map((id) => byId.get(id)).filter(Boolean);
  }

  function draw() {
    const { inbox } = store.state;
    const names = new Set(classNames());
    const isBehind =
      !isSending() &&
      (inbox !== pictures.length || pictures.some(({ label }) => label && !names.has(label)));
    empty.hidden = inbox > 0 || pictures.length > 0;
    labelling.element.hidden = !pictures.length;
    labelling.draw();
    redraw(top, [isSorting, isBehind, inbox > 0], () => [
      h("h2", "Inbox"),
      h(
        "span.note.spacer.state",
        { role: "status" },
        isSorting
          ? "Sorting…"
          : isBehind
            ? "It has changed since it was sorted."
            : inbox > 0 && "The most useful come first.",
      ),
      inbox > 0 && button(isBehind && !isSorting ? ".primary" : "", "Sort again", sort),
      addButtons("Pictures for the inbox", into(null), inbox ? "" : ".primary"),
    ]);
    const left = groups.map((ids) => [ids, members(ids)]).filter(([, its]) => its.length > 1);
    redraw(strangers, group ?? left.map(([, its]) => [its[0].id, its.length]), () =>
      group ? naming() : left.length > 0 && groupCards(left),
    );
  }

  const groupCards = (left) =>
    h(
      ".groups",
      h("p.note", "These look alike, and fit no class. A new one?"),
      left.map(([ids, its]) =>
        h(
          "button.group",
          { onclick: () => open(ids) },
          its.slice(0, COVERS).map(thumbnail),
          h("span", `Name these ${its.length}`),
        ),
      ),
    );

  const naming = () =>
    h(
      ".card.row",
      h("p.spacer", "Unselect any that do not belong, and name the rest."),
      nameForm({ label: "Name of the group", verb: "Make it a class" }, (name) => {
        if (!grid.selectedCount) throw new Error("No picture is selected.");
        grid.element.focus();
        labelling.moveTo(() => name, grid.targets(), true);
        sort();
      }),
      button("", "Back", () => {
        grid.element.focus();
        open(null);
      }),
    );

  function update() {
    draw();
    // While many are still coming, it would never hold still.
    const isWorthIt = !store.state.waiting || pictures.filter(({ label }) => label).length < ROUND;
    const isStale = sortedAt !== versionOf(store.state);
    if (isSorting) return;
    if (sortedAt === null) sort();
    else if (isStale && !isTouched && isWorthIt && !isSending()) sortQuietly();
  }

  return { element, update, drop: into(null), undone: sort };
}

const fitsAClass = ({ familiar, novelty }) => familiar && novelty <= 1;

function caption(picture) {
  const { label, score, error } = picture;
  if (error) return h("span.caption.bad.clip", { title: error }, "Cannot be read");
  if (label === undefined) return h("span.caption.note.clip", "No guess yet");
  if (label === null) return h("span.caption.warn.clip", "Unknown");
  const isUnknown = !fitsAClass(picture);
  const title = isUnknown ? `Unlike the examples. Best guess: ${label}` : label;
  return h(
    isUnknown ? "span.caption.clip.warn" : "span.caption.clip",
    { title },
    h("span.guess", label),
    h("span.score", isUnknown ? "new?" : percent(score)),
  );
}
