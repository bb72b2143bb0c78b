// Dialogs. Each gives a promise of what was chosen, which is undefined if it was dismissed.

import { button, fill, h } from "../dom.js";

const MOST_CHOICES = 50;

/** `draw(close)` gives the content. */
export function openDialog(title, draw, selector = "") {
  return new Promise((resolve) => {
    const dialog = h(`dialog${selector}`, { "aria-label": title });
    const close = (choice) => {
      dialog.close(); // which gives the focus back
      dialog.remove();
      resolve(choice);
    };
    const top = h(
      ".row",
      h("h2.spacer", title),
      button(".link", "Close", () => close()),
    );
    document.body.append(fill(dialog, h(".stack", top, draw(close))));
    dialog.onclose = () => close();
    dialog.showModal();
  });
}

export function confirm(title, text, verb) {
  return openDialog(title, (close) => [
    h("p", text),
    h(
      ".row",
      h("button", { autofocus: true, onclick: () => close() }, "Cancel"),
      button(".danger", verb, () => close(true)),
    ),
  ]);
}

/** A field and its button. If `submit(text)` throws, the reason is shown beside them. */
export function nameForm({ label, verb, value = "", placeholder = "", autofocus = false }, submit) {
  const input = h("input.spacer", {
    value,
    placeholder,
    autofocus,
    maxLength: 500,
    "aria-label": label,
  });
  const problem = h("p.bad", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    const typed = input.value;
    if (!typed.trim()) return input.focus();
    input.value = problem.textContent = ""; // at once, for someone who is already typing the next
    try {
      await submit(typed.trim());
    } catch (error) {
      problem.textContent = error.message;
      input.value ||= typed;
    }
  };
  if (value) input.onfocus = () => input.select();
  return h("form.name", { onsubmit }, h(".row", input, h("button.primary", verb)), problem);
}

export const sameName = (one, other) => key(one) === key(other);
const key = (name) => name.normalize("NFKC").toLowerCase().trim();

/** Type to narrow the list. Unless `onlyKnown`, what was typed can be a new class. */
export function pickClass(title, names, { onlyKnown = false } = {}) {
  return openDialog(title, (close) => {
    const list = h(".choices", { id: "choices", role: "listbox", "aria-label": "Classes" });
    const input = h("input", {
      autofocus: true,
      maxLength: 500,
      role: "combobox",
      "aria-label": "Class",
      "aria-controls": "choices",
      "aria-expanded": true,
      placeholder: onlyKnown ? "Find a class" : "Find a class, or name a new one",
    });
    let choices = [];
    let active = 0;

    function draw() {
      const typed = input.value.trim();
      const exact = names.filter((name) => sameName(name, typed));
      const like = names.filter((name) => key(name).includes(key(typed)));
      choices = [...new Set([...exact, ...like])]
        .slice(0, MOST_CHOICES)
        .map((name) => [name, name]);
      if (typed && !exact.length && !onlyKnown) choices.push([typed, `New class “${typed}”`]);
      fill(
        list,
        choices.map(([name, text], at) =>
          h(
            "",
            {
              id: `choice-${at}`,
              role: "option",
              "aria-selected": at === active,
              onclick: () => close(name),
            },
            text,
          ),
        ),
      );
      input.setAttribute("aria-activedescendant", `choice-${active}`);
      list.children[active]?.scrollIntoView({ block: "nearest" });
    }

    input.oninput = () => {
      active = 0;
      draw();
    };
    input.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.isComposing || !choices.length || !(step || event.key === "Enter")) return;
      event.preventDefault();
      if (!step) return close(choices[active][0]);
      active = (active + step + choices.length) % choices.length;
      draw();
    };
    draw();
    return [input, list];
  });
}
