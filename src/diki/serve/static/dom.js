// Making elements and words. Text only ever enters the page as text, through these.

export const byId = (id) => document.getElementById(id);

/** `h("p.note", {hidden: true}, "text", child)`. A name with a dash, or `role`, is an attribute. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element[name] = value;
  }
  return fill(element, ...children);
}

/** Children that are null, undefined or false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

export function button(selector, text, onclick, key) {
  const hint = key && h("kbd", { "aria-hidden": true }, key);
  return h(`button${selector}`, { type: "button", onclick: () => onclick() }, text, hint);
}

/**
 * A double click acts once. Its second click would meet whatever the first has put in that place.
 * Only an element with `data-repeats` gets both.
 */
export function ignoreSecondClicks() {
  let last = null;
  const guard = (event) => {
    const repeater = event.target.closest("[data-repeats]");
    if (event.detail < 2) last = repeater;
    else if (!repeater || repeater !== last) {
      event.stopPropagation();
      event.preventDefault();
    }
  };
  document.addEventListener("click", guard, true);
}

const drawn = new WeakMap();

/** Draws `element` anew only if `facts` have changed, and gives the focus back. */
export function redraw(element, facts, draw) {
  const key = JSON.stringify(facts);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  const controls = () => [...element.querySelectorAll("a, button, input")];
  const focused = document.activeElement;
  const place = controls().indexOf(focused);
  fill(element, draw());
  if (place < 0 || focused.isConnected) return;
  const now = controls();
  const same = (control) => control?.textContent === focused.textContent;
  const heir = same(now[place]) ? now[place] : (now.find(same) ?? now[place]);
  heir?.focus({ preventScroll: true });
}

/** Puts these children in that order, and moves none needlessly, since a move loses the focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, at) => {
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
  });
}

/** A stretch of a track, in shares of its length. */
export function bar(selector, from, to) {
  const stretch = h("span");
  stretch.style.left = `${100 * from}%`;
  stretch.style.width = `${100 * (to - from)}%`;
  return h(`span.bar${selector}`, { "aria-hidden": true }, stretch);
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
