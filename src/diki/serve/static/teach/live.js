// Something of a task that is fetched again when the task changes, one request at a time.

import { call } from "../api.js";
import { h } from "../dom.js";
import { notify, route, store } from "./store.js";

const RETRY_MS = 3000;

export class Live {
  value = null; // the last answer
  answered = 0; // how many of this tab's changes that includes
  #isFetching = false;
  #version = null;
  #retryAt = 0;
  #changes = new Map(); // by id: {turn, picture}, with no picture for one that has left

  /** `status` says `waiting` until the first answer, and why if one fails. `show` gets each. */
  constructor(task, rest, waiting, show = () => {}) {
    Object.assign(this, { task, rest, show });
    this.status = h("p.note", { role: "status" }, waiting);
  }

  /** The next update fetches, whether or not the task has changed. */
  expire() {
    this.#version = null;
    this.#retryAt = 0;
  }

  async update() {
    const { state, settled } = store;
    const version = [state.version, state.learned, state.training.state, settled].join();
    if (this.#isFetching || version === this.#version || Date.now() < this.#retryAt) return;
    this.#isFetching = true;
    this.#version = version;
    const found = await call(route(this.task, this.rest)).catch((error) => error);
    const failed = found instanceof Error;
    this.#isFetching = false;
    Object.assign(this.status, { hidden: !failed, className: "bad" });
    if (failed) {
      this.status.textContent = `${found.message} Trying again…`;
      [this.#version, this.#retryAt] = [null, Date.now() + RETRY_MS];
    } else if (store.state?.name === this.task) {
      [this.value, this.answered] = [found, settled];
      this.show(found);
    }
    notify();
  }

  /** The change that this tab has just made takes these pictures off the list, or puts them back. */
  expect(pictures, { areThere }) {
    for (const picture of pictures) {
      this.#changes.set(picture.id, { turn: store.made, picture: areThere ? picture : null });
    }
  }

  /** The pictures of the last answer, with the changes that it could not know of yet. */
  withChanges(pictures) {
    const byId = new Map(pictures.map((picture) => [picture.id, picture]));
    for (const [id, { turn, picture }] of this.#changes) {
      if (turn <= this.answered) this.#changes.delete(id);
      else if (!picture) byId.delete(id);
      else if (!byId.has(id)) byId.set(id, picture);
    }
    return [...byId.values()];
  }
}
