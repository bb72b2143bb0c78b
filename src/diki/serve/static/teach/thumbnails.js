// A task's pictures. They are fetched, since an <img> cannot send the token, and only once in view.

import { call } from "../api.js";
import { h } from "../dom.js";
import { openDialog } from "./dialogs.js";
import { route, store } from "./store.js";

const KEPT = 1500;
const AT_ONCE = 3; // a browser has six connections, and edits need some
const sources = new Map(); // object URLs by route, the least recently used first
const waiting = new Set();
let fetching = 0;

const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) waiting.add(target);
      else waiting.delete(target);
    }
    fetchNext();
  },
  { rootMargin: "200px" },
);

export function thumbnail({ id, image = "" }) {
  const box = h("span.thumbnail", {
    title: image,
    "data-route": route(store.state.name, `/pictures/${id}`),
  });
  if (!show(box)) watcher.observe(box);
  return box;
}

/** A thumbnail that enlarges, with a caption. */
export function captioned(picture, ...caption) {
  const enlarging = { onclick: () => enlarge(picture), "aria-label": `Enlarge ${picture.image}` };
  return h(
    "figure.captioned",
    h("button", enlarging, thumbnail(picture)),
    h("figcaption", caption),
  );
}

export async function enlarge({ id, image }) {
  const frame = h(".large");
  const loading = call(route(store.state.name, `/pictures/${id}?large=true`), { as: "blob" }).then(
    (blob) =>
      frame.append(h("img", { src: URL.createObjectURL(blob), alt: image, draggable: false })),
    (error) => frame.append(error.message),
  );
  await Promise.all([loading, openDialog(image || "Picture", () => frame, ".wide")]);
  URL.revokeObjectURL(frame.firstChild.src);
}

function show(box) {
  const { route } = box.dataset;
  const src = sources.get(route);
  if (!src) return false;
  sources.delete(route);
  sources.set(route, src);
  box.replaceChildren(h("img", { src, alt: "", draggable: false, decoding: "async" }));
  return true;
}

function fetchNext() {
  for (const box of waiting) {
    if (fetching >= AT_ONCE) return;
    waiting.delete(box);
    watcher.unobserve(box);
    if (box.isConnected && !show(box)) load(box);
  }
}

async function load(box) {
  fetching += 1;
  try {
    sources.set(
      box.dataset.route,
      URL.createObjectURL(await call(box.dataset.route, { as: "blob" })),
    );
    show(box);
    for (const [oldest, src] of sources) {
      if (sources.size <= KEPT) break;
      sources.delete(oldest);
      URL.revokeObjectURL(src);
    }
  } catch (error) {
    if (error.status === 404)
      box.replaceChildren(h("span.note", { "aria-hidden": true }, "No picture kept"));
    else setTimeout(() => box.isConnected && watcher.observe(box), 2000);
  }
  fetching -= 1;
  fetchNext();
}
