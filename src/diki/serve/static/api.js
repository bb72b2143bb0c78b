// Calls to the server, and the form that asks for its token.

import { byId } from "./dom.js";

const MAX_FILE_BYTES = 63 * 2 ** 20;

const NO_ANSWER = "The server does not answer. Check that it is still running.";
const BY_PROXY = {
  413: "A proxy in front of the server refuses so large an upload. Raise its limit to 64 MiB.",
};

/** Its `status` is the server's, or 0 if there was no answer. If it `isPassing`, try again. */
export class Refusal extends Error {
  constructor(message, status, facts = {}) {
    super(message);
    Object.assign(this, { status, isPassing: [0, 401].includes(status), ...facts });
  }
}

export async function call(route, { method, json, form, signal, as = "json" } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = json ? { "Content-Type": "application/json" } : {};
  if (token) {
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  }
  const body = json ? JSON.stringify(json) : form;
  let response;
  try {
    method ??= body ? "POST" : "GET";
    response = await fetch(route, { method, headers, body, signal });
    if (response.ok) return response.status === 204 ? {} : await response[as]();
  } catch {
    throw new Refusal(NO_ANSWER, 0);
  }
  if (response.status === 401) {
    if (token === sessionStorage.getItem("token")) askForToken(Boolean(token));
    throw new Refusal("The server needs its token, in the field at the top.", 401);
  }
  const { status } = response;
  const { detail, later } = await response.json().catch(() => ({}));
  if (!detail && [502, 503, 504].includes(status)) throw new Refusal(NO_ANSWER, 0); // by a proxy
  const fault = BY_PROXY[status] ?? `The server failed (${status}). Its terminal may say why.`;
  const isPassing = status === 408 || response.headers.has("Retry-After");
  throw new Refusal(detail ?? fault, status, { later, isPassing });
}

/** Why a file cannot be sent, if so. The browser would only say that the request failed. */
export async function faultOf(file) {
  if (file.size > MAX_FILE_BYTES) return "The file is over the limit of 63 MiB. Scale it down.";
  const gone = "The file has been moved or changed, or is a folder. Choose it again.";
  return file
    .slice(0, 1)
    .arrayBuffer()
    .then(
      () => null,
      () => gone,
    );
}

export function formOf(files, fields = {}) {
  const form = new FormData();
  for (const file of files) form.append("images", file);
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) if (value) form.append(name, value);
  }
  return form;
}

/** In the banner at the top. A missing token has a banner of its own. */
export function showProblem(error) {
  const text = error && error.status !== 401 ? error.message : "";
  byId("problem").hidden = !text;
  if (byId("problem").textContent !== text) byId("problem").textContent = text;
}

export function whenUnlocked(retry) {
  byId("token-form").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", byId("token").value.trim());
    byId("token-form").hidden = true;
    retry();
  };
}

function askForToken(wasWrong) {
  if (!byId("token-form").hidden) return;
  byId("token-problem").textContent = wasWrong
    ? "That token is wrong. Check it, and type it into this field again."
    : "This server is locked. Type its token into this field; whoever started it has one.";
  byId("token-form").hidden = false;
  byId("token").focus();
  byId("token").select();
}
