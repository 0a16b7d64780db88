// Requests, and what waits in this browser until the server has confirmed it.

import { getCsrfToken } from "../base.js";

/** The server understood and said no. Asking again will not help. */
export class RequestRefusedError extends Error {}

const RETAINED_MESSAGE = "Your work is kept in this browser, and is sent as soon as it can be.";

export async function post(url, body) {
  let response, text;
  try {
    response = await fetch(url, {
      method: "POST",
      headers: { Accept: "application/json", "Content-Type": "application/json", "X-CSRFToken": getCsrfToken() },
      body: JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value),
      signal: AbortSignal.timeout(60_000),
    });
    text = await response.text();
    if (response.ok) return JSON.parse(text);
  } catch {
    throw new Error(`The server cannot be reached. ${RETAINED_MESSAGE}`);
  }
  // Anything but plain text comes from a proxy, not from the application.
  if (!response.headers.get("Content-Type")?.startsWith("text/plain")) {
    throw new Error(`The server answered ${response.status}. ${RETAINED_MESSAGE}`);
  }
  if ([400, 404, 413].includes(response.status)) throw new RequestRefusedError(text);
  throw new Error(`${response.status === 401 ? "You are signed out. Reload the page to sign in." : text} ${RETAINED_MESSAGE}`);
}

/** Values that outlive the page. Each has a storage key of its own, so two tabs never overwrite each other's. */
export class BrowserStore {
  #prefix;

  constructor(prefix) {
    this.#prefix = `${prefix}:`;
  }

  get(id) {
    return JSON.parse(localStorage.getItem(this.#prefix + id));
  }

  put(id, value) {
    localStorage.setItem(this.#prefix + id, JSON.stringify(value));
  }

  /** With `sent`, only if it has not changed since that was sent. */
  remove(id, sent) {
    if (!sent || JSON.stringify(sent) === JSON.stringify(this.get(id))) localStorage.removeItem(this.#prefix + id);
  }

  listIds() {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.#prefix));
    return keys.map((key) => Number(key.slice(this.#prefix.length))).sort((a, b) => a - b);
  }
}
