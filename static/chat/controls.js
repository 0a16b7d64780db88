// Small things that the sidebar and the thread both use.
import { getCsrfToken } from "../base.js";

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const createElement = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);

export async function post(url, fields = {}) {
  const options = { method: "POST", body: new URLSearchParams(fields), headers: { "X-CSRFToken": getCsrfToken() } };
  const response = await fetch(url, options).catch(() => Promise.reject(new Error("The server cannot be reached.")));
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

// Opens a popover under `anchor`, or over it where there is no room.
export function openMenu(menu, anchor) {
  anchor.focus(); // closing the popover returns the focus here
  menu.showPopover();
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const fits = bottom + menu.offsetHeight + 12 < innerHeight;
  menu.style.left = `${Math.max(8, Math.min(left, innerWidth - menu.offsetWidth - 8))}px`;
  menu.style.top = `${fits ? bottom + 4 : Math.max(8, top - menu.offsetHeight - 4)}px`;
  $("button:enabled, a", menu)?.focus();
}

// Resolves to the value of the button that closed the dialog.
export function openDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

document.addEventListener("keydown", (event) => {
  const menu = event.target.closest?.(".menu");
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!menu || !step) return;
  event.preventDefault();
  const items = $$("button:enabled, a", menu);
  items.at((items.indexOf(event.target) + step) % items.length).focus();
});

document.addEventListener("click", ({ target }) => {
  if (target.closest(".menu :is(button, a)")) target.closest(".menu").hidePopover();
  if (target.closest("[data-close]")) target.closest("dialog").close();
});
