// Calls to the server, and the form that asks for its token.

import { byId } from "./dom.js";

const MAX_FILE_BYTES = 63 * 2 ** 20;

/** Its `status` is the server's, or 0 if there was no answer. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(route, { method, json, form, as = "json" } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = json ? { "Content-Type": "application/json" } : {};
  if (token) {
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  }
  const body = json ? JSON.stringify(json) : form;
  let response;
  try {
    response = await fetch(route, { method: method ?? (body ? "POST" : "GET"), headers, body });
    if (response.ok) return response.status === 204 ? {} : await response[as]();
  } catch {
    throw new Refusal("The server does not answer. Check that it is still running.", 0);
  }
  if (response.status === 401) {
    if (token === sessionStorage.getItem("token")) askForToken(Boolean(token));
    throw new Refusal("The server needs its token, in the field at the top.", 401);
  }
  const { detail } = await response.json().catch(() => ({}));
  const fault = `The server failed (${response.status}). Its terminal may say why.`;
  throw new Refusal(detail ?? fault, response.status);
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
