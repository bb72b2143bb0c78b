// What is always in view: the accuracy, what would help, each class, and what is confused.

import { bar, byId, count, h, percent, redraw } from "../dom.js";
import { Live } from "./live.js";
import { address, store } from "./store.js";

const VIEWS = { classes: "classes", suspects: "check", inbox: "inbox", train: "ship", ship: "try" };
const WEAK = 0.7;

const [headline, body] = [h("summary"), h(".stack")];
const details = h("details", headline, body);
const wide = matchMedia("(min-width: 901px)");
const fold = () => {
  details.open = wide.matches;
};
wide.onchange = fold;
fold();
body.onclick = (event) => {
  if (event.target.matches("a")) fold();
};
byId("summary").append(details);

let live = null;

/** How the chosen task stands, or null until that is known. */
export const currentAssessment = () => (live?.task === store.state.name ? live.value : null);

export function drawSummary() {
  const { state } = store;
  if (live?.task !== state.name) live = new Live(state.name, "/assessment", "Measuring…");
  live.update();
  const assessment = live.value;
  const counts = state.classes.map(({ name, pictures }) => [name, pictures]);
  const isBusy = state.waiting > 0 || state.marking;
  redraw(headline, [state.name, assessment, isBusy, state.refusal], () => [
    accuracy(assessment, isBusy, state.refusal),
    live.status,
  ]);
  redraw(
    body,
    [state.name, assessment, counts],
    () =>
      assessment && [
        advice(assessment),
        classes(counts, assessment.recall),
        confusions(assessment),
      ],
  );
}

function accuracy(found, isBusy, refusal) {
  const heading = h(".row", h("h2.spacer", "Accuracy"), isBusy && h("span.chip.busy", "Learning…"));
  if (!found) return heading;
  if (found.accuracy === null) {
    const why = refusal
      ? "Not measured here."
      : isBusy
        ? "Not measured yet."
        : "Not measured yet. That takes two classes, and four pictures in one.";
    return [heading, h("p.note", why)];
  }
  const [low, high] = found.accuracy_interval;
  return [
    heading,
    h(
      "p.figure",
      h("b.accuracy", percent(found.accuracy)),
      h("span.interval", `likely ${percent(low)} to ${percent(high)}`),
    ),
    bar("", low, high),
    h("p.note.method", `From ${count(found.held_out, "picture")}, each tested unseen.`),
  ];
}

function advice({ advice }) {
  const href = ({ kind, label }) =>
    address(label ? { view: "class", label } : { view: VIEWS[kind] ?? "classes" });
  return (
    advice.length > 0 &&
    h(
      "section",
      h("h2", "What would help most"),
      h(
        "ul.advice",
        advice.map((it) => h("li", h("a", { href: href(it) }, it.text))),
      ),
    )
  );
}

function classes(counts, recalls) {
  const row = ([name, pictures]) => {
    const recall = Object.hasOwn(recalls, name) ? recalls[name] : null;
    return h(
      "tr",
      h("th", { scope: "row" }, name),
      h("td", pictures.toLocaleString("en")),
      h("td", recall !== null && bar(recall < WEAK ? ".warn" : "", 0, recall)),
      h("td", recall === null ? "–" : percent(recall)),
    );
  };
  const meaning = "Recall: the share of the class's pictures that it gets right.";
  return (
    counts.length > 0 &&
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          h("th", "Class"),
          h("th", "Pictures"),
          h("th", { colSpan: 2, title: meaning }, "Got right"),
        ),
      ),
      h("tbody", counts.map(row)),
    )
  );
}

function confusions({ confused }) {
  return (
    confused.length > 0 &&
    h(
      "section",
      h("h2", "What it mixes up"),
      h(
        "ul.confused",
        confused.map(({ label, predicted, images }) =>
          h(
            "li",
            h("span.spacer", h("b", label), " taken for ", h("b", predicted)),
            h("span.note", `${images}×`),
          ),
        ),
      ),
    )
  );
}
