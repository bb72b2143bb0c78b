// What the foot of the page says. A toast passes, and a failure stays until it is dismissed.

import { button, byId, count, fill, h } from "../dom.js";

const TOAST_MS = 7000;
const FAILURES_SHOWN = 200;
const panel = h(".stack");
let failures = [];
let toastTimer;
byId("activity").append(panel);

/** `action` is a button. With no text, the toast goes. */
export function toast(text, action) {
  fill(byId("toasts"), text && h(".toast", h("span", text), action));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(byId("toasts")), TOAST_MS);
}

/**
 * Each failure is {what, why}, and perhaps `again`. "Try again" calls each such function once,
 * with all the failures that name it.
 */
export function fail(added) {
  failures = failures.concat(added);
  fill(panel, failures.length > 0 && card());
}

function card() {
  const shown = failures;
  const keep = (kept) => {
    failures = [];
    fail(kept);
  };
  const retry = () => {
    keep(shown.filter(({ again }) => !again));
    for (const again of new Set(shown.map((it) => it.again))) {
      again?.(shown.filter((it) => it.again === again));
    }
  };
  const earlier = shown.length - FAILURES_SHOWN;
  const list = h(
    "ul",
    earlier > 0 && h("li", `${count(earlier, "earlier one")}, and then:`),
    shown.slice(-FAILURES_SHOWN).map(({ what, why }) => h("li", h("b", what), `: ${why}`)),
  );
  requestAnimationFrame(() => (list.scrollTop = list.scrollHeight));
  return h(
    ".failures",
    { role: "alert" },
    h(
      ".row",
      h("b.bad.spacer", `Not done (${shown.length.toLocaleString("en")})`),
      shown.some(({ again }) => again) && button("", "Try again", retry),
      button("", "Dismiss", () => keep([])),
    ),
    list,
  );
}
