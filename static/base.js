// What every page shares: the CSRF token, error messages, copying, confirmation, double clicks and the narrow-screen menu.

// Read at each use, since signing in from another tab changes it.
export const getCsrfToken = () => document.cookie.match(/(?:^|; )whetstone_csrf=([^;]*)/)?.[1] ?? "";

export function showToast(text, kind = "") {
  const container = document.getElementById("toasts");
  if ([...container.children].some((child) => child.textContent === text)) return;
  const notice = Object.assign(document.createElement("p"), { className: `notice ${kind}`, textContent: text });
  notice.addEventListener("click", () => notice.remove());
  container.append(notice);
  setTimeout(() => notice.remove(), kind === "error" ? 10000 : 3000);
}

export async function copyText(text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Over plain HTTP there is no clipboard object.
    const supplyText = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supplyText, { once: true });
    document.execCommand("copy");
  }
  showToast("Copied");
}

function showSidebar(open) {
  document.body.classList.toggle("sidebar-open", open);
  document.querySelector("[data-toggle-sidebar]")?.setAttribute("aria-expanded", open);
}

document.addEventListener("click", ({ target }) => {
  const copier = target.closest("[data-copy]");
  if (copier) copyText(document.querySelector(copier.dataset.copy).textContent);
  if (target.closest("[data-back]")) history.back();
  if (target.closest("[data-toggle-sidebar]")) showSidebar(!document.body.classList.contains("sidebar-open"));
  else if (!target.closest("#sidebar")) showSidebar(false);
});

// The second click of a double click is dropped, also when the first has put another button under the pointer.
// Buttons that people press several times in a row, such as "next", stand inside an element with data-repeatable.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button") || event.target.closest("[data-repeatable]")) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  },
  { capture: true },
);

// The server acts once on each submission key. A page reached by Back gets new keys, so its forms work again.
addEventListener("pageshow", () => {
  for (const key of document.getElementsByName("submission")) key.value = crypto.getRandomValues(new Uint32Array(2)).join("-");
});

document.addEventListener("keydown", ({ key }) => key === "Escape" && showSidebar(false));

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm ?? event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  const token = event.target.elements.csrfmiddlewaretoken;
  if (token) token.value = getCsrfToken();
});

document.addEventListener("htmx:configRequest", ({ detail }) => {
  detail.headers["X-CSRFToken"] = getCsrfToken();
  delete detail.parameters.csrfmiddlewaretoken;
});

// A refresh replaces tables, which would scroll them back to their first column and take the focus from them.
const listTables = () => [...document.querySelectorAll(".table")];
let tableStates = [];
document.addEventListener("htmx:beforeSwap", () => {
  tableStates = listTables().map((table) => ({ left: table.scrollLeft, focused: table === document.activeElement }));
});
document.addEventListener("htmx:afterSwap", () => {
  listTables().slice(0, tableStates.length).forEach((table, index) => {
    table.scrollLeft = tableStates[index].left;
    if (tableStates[index].focused) table.focus({ preventScroll: true });
  });
});

document.addEventListener("htmx:responseError", ({ detail: { xhr } }) => {
  const isText = xhr.getResponseHeader("Content-Type")?.startsWith("text/plain");
  showToast(isText ? xhr.responseText : `The server answered ${xhr.status}.`, "error");
});

document.addEventListener("htmx:sendError", () => showToast("The server cannot be reached.", "error"));
