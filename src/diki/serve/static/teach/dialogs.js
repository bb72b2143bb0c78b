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

export const isDialogOpen = () => Boolean(document.querySelector("dialog:modal"));

/** A dialog is about the view that it was opened in, and goes with it. */
export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

export function confirm(title, text, verb, style = ".danger") {
  return openDialog(title, (close) => [
    h("", text),
    h(
      ".row",
      h("button", { autofocus: true, onclick: () => close() }, "Cancel"),
      button(style, verb, () => close(true)),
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
const plain = (name) => name.normalize("NFKC").trim();
const folded = (name) => plain(name).toUpperCase().toLowerCase();
// As on the server, case counts only in a lone letter.
const key = (name) => ([...plain(name)].length === 1 ? plain(name) : folded(name));

/**
 * Gives {name, isNew}. Enter takes what was typed, and the arrows the names that contain it.
 * With `onlyKnown`, nothing can be a new class.
 */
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
    let active = -1;

    function draw() {
      const typed = input.value.trim();
      const exact = names.filter((name) => sameName(name, typed));
      const like = names.filter((name) => folded(name).includes(folded(typed)));
      choices = [...new Set([...exact, ...like])]
        .slice(0, MOST_CHOICES)
        .map((name) => ({ name, isNew: false }));
      if (typed && !exact.length && !onlyKnown) choices.unshift({ name: typed, isNew: true });
      fill(
        list,
        choices.map((choice, at) =>
          h(
            "",
            {
              id: `choice-${at}`,
              role: "option",
              "aria-selected": at === active,
              onclick: () => close(choice),
            },
            choice.isNew ? `New class “${choice.name}”` : choice.name,
          ),
        ),
      );
      input.setAttribute("aria-activedescendant", `choice-${active}`);
      list.children[active]?.scrollIntoView({ block: "nearest" });
    }

    input.oninput = () => {
      active = input.value.trim() ? 0 : -1;
      draw();
    };
    input.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.isComposing || !choices.length || !(step || event.key === "Enter")) return;
      event.preventDefault();
      if (step) {
        active = (Math.max(active + step, -1) + choices.length) % choices.length;
        draw();
      } else if (choices[active]) close(choices[active]);
    };
    draw();
    return [input, list];
  });
}
