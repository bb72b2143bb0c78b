// The pictures that someone has tried, each on a card with its answer.

import { faultOf } from "./api.js";
import { arrange, bar, button, count, h, percent, redraw } from "./dom.js";

const MOST_CARDS = 64;

export class Answers {
  #cards = [];
  #running = new Set();
  #passedOver = 0;
  #facts = null;
  #status = h(".row");
  #list = h(".stack");
  element = h(".stack", this.#status, this.#list);

  /**
   * `ask(file)` gives an answer. If that has no map, `askForMap(file)` gives one afterwards.
   * `extras(card)` adds to a card.
   */
  constructor({ ask, askForMap, extras }) {
    Object.assign(this, { ask, askForMap, extras });
  }

  add(files) {
    const cards = files.slice(0, MOST_CARDS).map((file) => ({
      file,
      isStale: true,
      round: 0,
      element: h("article.card.answer", { "aria-label": file.name }),
    }));
    this.#passedOver = files.length - cards.length;
    this.#cards = [...cards, ...this.#cards].slice(0, MOST_CARDS);
    this.#run();
  }

  /** The question or the task has changed. */
  askAgain(cards = this.#cards) {
    for (const card of cards) Object.assign(card, { isStale: true, round: card.round + 1 });
    this.#run();
  }

  clear() {
    this.#cards = [];
    this.#passedOver = 0;
    this.draw();
  }

  /** Cards are drawn anew whenever `facts`, which `extras` depends on, have changed. */
  draw(facts = this.#facts) {
    this.#facts = facts;
    const left = this.#cards.filter((card) => card.isStale).length;
    const failed = this.#cards.filter((card) => card.error && !card.isStale);
    redraw(this.#status, [left, failed.length, this.#cards.length, this.#passedOver], () => [
      h("span.note.left", { role: "status" }, left > 0 && `${count(left, "picture")} left`),
      failed.length > 0 && h("span.bad", `${failed.length} failed`),
      this.#passedOver > 0 &&
        h(
          "span.warn",
          `Only ${MOST_CARDS} are tried at a time, and not the other ${this.#passedOver}.`,
        ),
      h("span.spacer"),
      this.#cards.length > 0 && button(".link", "Clear", () => this.clear()),
    ]);
    for (const card of this.#cards) {
      card.element.ariaBusy = card.isStale;
      redraw(card.element, [card.answered, card.map?.of, card.error, card.note, facts], () =>
        this.#card(card),
      );
    }
    arrange(
      this.#list,
      this.#cards.map((card) => card.element),
    );
  }

  #run() {
    this.draw();
    this.#each(
      "answers",
      (card) => card.isStale,
      (card) => this.#answer(card),
    );
  }

  async #each(name, needs, work) {
    if (this.#running.has(name)) return;
    this.#running.add(name);
    const next = () =>
      this.#cards.find((card) => card.isUrgent && needs(card)) ?? this.#cards.find(needs);
    for (let card = next(); card; card = next()) {
      await work(card);
      this.draw();
    }
    this.#running.delete(name);
    if (name === "answers" && this.askForMap) {
      const needsMap = (card) => card.answer && card.map?.of !== subject(card.answer);
      this.#each("maps", needsMap, (card) => this.#map(card));
    }
  }

  async #answer(card) {
    const round = card.round;
    const fault = await faultOf(card.file);
    const found = fault
      ? { error: fault }
      : await this.ask(card.file).catch(({ message }) => ({ error: message }));
    if (round !== card.round) return;
    Object.assign(card, { isStale: false, isUrgent: false, error: found.error, answered: round });
    card.answer = found.error ? null : found;
    if (found.map) card.map = { of: subject(found), source: found.map };
  }

  async #map(card) {
    const of = subject(card.answer);
    card.map = { of, source: await this.askForMap(card.file).catch(() => null) };
  }

  #card(card) {
    const { answer, error, file } = card;
    const map = answer && card.map?.of === subject(answer) && card.map.source;
    const view = (selector, src, alt) =>
      src ? h(selector, { src, alt, draggable: false }) : h(".blank");
    const views = h(
      answer?.region ? ".views.frame" : ".views",
      h("figure", view("img.picture", answer?.picture, "The picture"), h("figcaption", file.name)),
      h(
        "figure",
        view("img.map", map, "The map"),
        h(
          "figcaption",
          answer && (answer.region ? "The strangest place" : "Roughly what spoke for it"),
        ),
      ),
    );
    if (error) {
      return [
        h("b", file.name),
        h(
          ".row",
          h("span.bad.error", error),
          button("", "Try again", () => this.askAgain([card])),
        ),
      ];
    }
    return [
      views,
      h(".stack", answer ? [verdict(answer), this.extras?.(card)] : h("h2.label", "…")),
    ];
  }
}

const subject = (answer) => JSON.stringify([answer.task, answer.label, answer.region]);

function verdict(answer) {
  const isUnknown = answer.label === null || (answer.task !== null && !answer.familiar);
  const label = answer.labels ? answer.labels.join(", ") || "No tag" : answer.label;
  const others = answer.top.slice(1, 3).filter(({ score }) => score >= 0.05);
  const [unknown, why] =
    answer.region && answer.novelty > 1
      ? ["Defect", "It is of no kind that was taught"]
      : ["Unknown", "It is not like anything that was taught"];
  const detail = isUnknown
    ? [why + (label === null ? "" : `. Best guess: ${label}`)]
    : [`${percent(answer.score)} sure`, others.map((it) => `${it.label} ${percent(it.score)}`)];
  const source = answer.task === null ? "from the labels' words alone" : `task ${answer.task}`;
  return [
    h(
      "",
      h(isUnknown ? "h2.label.warn" : "h2.label", isUnknown ? unknown : label),
      h("p.detail.note", [...detail.flat(), source].join(" · ")),
    ),
    answer.novelty !== null && novelty(answer.novelty, answer.region),
    answer.warning && h("p.note.warn", answer.warning),
  ];
}

function novelty(value, inspects) {
  const [unlike, like] = inspects
    ? ["Unlike the good frames", "Much like the good frames"]
    : ["Unlike the examples: maybe something new", "Much like the examples"];
  const words = value > 1 ? unlike : value > 0.5 ? "A little unusual" : like;
  const meaning = "0 is a typical example, and only 1 example in 20 is above 1.";
  return h(
    "p.row.novelty",
    { title: meaning },
    bar(value > 1 ? ".warn" : "", 0, Math.min(Math.max((value + 0.5) / 2.5, 0.05), 1)),
    words,
    h("span.note", `(novelty ${value.toFixed(1).replace("-0.0", "0.0")})`),
  );
}
