// The view for trying pictures, where one click corrects an answer.

import { Answers } from "../answers.js";
import { call, formOf } from "../api.js";
import { button, h } from "../dom.js";
import { act, meaning } from "./actions.js";
import { addButtons } from "./adding.js";
import { pickClass } from "./dialogs.js";
import { classNames, place, route, store } from "./store.js";
import { captioned } from "./thumbnails.js";

const CLASS_BUTTONS = 10;

export function tryView({ task }) {
  const ask = async (file, query = "") =>
    (await call(route(task, `/answers${query}`), { form: formOf([file]) }))[0];
  const answers = new Answers({
    ask,
    askForMap: async (file) => (await ask(file, "?map=true")).map,
    extras,
  });
  const drop = () => (found) => answers.add(found.map(({ file }) => file));
  let learned = store.state.learned;

  async function teach(card, { name: label, isNew }) {
    Object.assign(card, { note: `Learning that it is “${label}”…`, isUrgent: true });
    answers.draw();
    const options = {
      what: `Teaching ${card.file.name}`,
      query: { wait: true, ...meaning(isNew) },
    };
    await act(task, "/pictures", { form: formOf([card.file], { label }) }, options);
    card.note = null;
    answers.askAgain([card]);
  }

  function extras(card) {
    const { top, neighbours, taught } = card.answer;
    if (place().task !== task || !store.state || store.state.refusal) return null;
    const all = classNames();
    const names = all.length > CLASS_BUTTONS ? top.map(({ label }) => label) : all;
    const choice = (name) => {
      const chip = button(".chip", name, () => teach(card, { name }));
      chip.ariaPressed = name === taught;
      return chip;
    };
    return [
      h(
        ".neighbours",
        h("span.note", "Most like it"),
        neighbours.map((it) => captioned(it, it.label)),
      ),
      h(
        ".row.correction",
        h(
          "span.note",
          { role: "status" },
          card.note ?? (taught ? "You taught it as:" : "Teach it that this is:"),
        ),
        names.map(choice),
        button(".chip", "Other…", async () => {
          const chosen = await pickClass("What is it?", classNames());
          if (chosen) teach(card, chosen);
        }),
      ),
    ];
  }

  function update() {
    if (learned !== store.state.learned) answers.askAgain();
    learned = store.state.learned;
    answers.draw(classNames());
  }

  const element = h(
    ".stack",
    h(
      ".dropzone",
      h("p", h("b", "Drop pictures here to try them."), " They are kept only if you teach them."),
      h(".row", addButtons("Try a picture", drop, ".primary")),
    ),
    answers.element,
  );
  return { element, update, drop };
}
