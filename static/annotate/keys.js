// Turns key presses and clicks into commands: a name, and for some the response that they are about.

import { blurField } from "./paint.js";

const KEYS = {
  enter: "submit",
  backspace: "undo",
  u: "undo",
  "=": "tie-rest",
  t: "tie-rest",
  b: "all-bad",
  f: "flag-next",
  e: "rate",
  r: "rewrite",
  w: "write",
  c: "comment",
  s: "skip",
  p: "previous",
  m: "raw",
  g: "guidelines",
  "?": "help",
  escape: "escape",
};

function parseCommand(event) {
  const hasModifier = event.ctrlKey || event.metaKey;
  if (event.target.closest("textarea, input, select")) {
    if (event.key === "Escape") return ["leave"];
    return hasModifier && event.key === "Enter" ? ["submit"] : null;
  }
  if (event.key === "Enter" && event.target.closest("a, button, summary")) return null;
  if (event.altKey || (hasModifier && event.key !== "Enter")) return null;
  // By the key's position, since Shift changes its character, and some layouts need Shift for a digit.
  const digit = /^(?:Digit|Numpad)([1-9])$/.exec(event.code);
  if (digit) return [event.shiftKey ? "tie" : "pick", digit[1] - 1];
  const name = KEYS[event.key.toLowerCase()];
  return name ? [name] : null;
}

export function listenForCommands(run) {
  addEventListener("keydown", (event) => {
    if (event.isComposing || document.querySelector("dialog[open]")) return;
    const command = parseCommand(event);
    if (!command) return;
    event.preventDefault();
    if (!event.repeat) run(...command); // a key that is held down must not run through the next tasks
  });

  addEventListener("click", (event) => {
    const control = event.target.closest("a, button, summary, [data-do]");
    if (!control?.dataset.do) return;
    const isButton = control.matches("button");
    // The end of selecting text, or the second half of a double click, which may have begun on another page.
    if (!isButton && (!getSelection().isCollapsed || event.detail > 1)) return;
    if (event.detail) blurField(); // after a click, Enter submits instead of clicking again
    const name = control.dataset.do === "place" && event.shiftKey ? "tie" : control.dataset.do;
    run(name, Number(control.closest("[data-item]")?.dataset.item));
  });

  // Shift and a click would extend a selection instead of making a tie.
  addEventListener("mousedown", (event) => {
    if (event.shiftKey && event.target.closest("[data-do=place]")) event.preventDefault();
  });
}
