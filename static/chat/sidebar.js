// The list of chats, the open chat's title, and each chat's menu.
import { showToast } from "../base.js";
import { $, $$, openDialog, createElement, openMenu, post } from "./controls.js";

const chats = $(".chats");
const list = $("#chat-list");
const menu = $("#chat-menu");
let selectedEntry;

const findEntry = (id) => $(`.chat-entry[data-id="${id}"]`, list);
const createEntry = () => $("#chat-entry").content.firstElementChild.cloneNode(true);
const getEntryUrl = (entry) => `/chat/${entry.dataset.id}/`;
// A chat may be both in the list and above the thread.
const listEntryCopies = (entry) => $$(`.chat-entry[data-id="${entry.dataset.id}"]`);
const refresh = () => document.body.dispatchEvent(new Event("chats-changed"));
const markCurrent = () => findEntry(chats.dataset.current)?.firstChild.setAttribute("aria-current", "page");

// Puts the open chat at the top of today's, without asking the server for the list again.
export function moveToTop({ conversation, title, url }) {
  chats.dataset.current = conversation;
  const fill = (entry) => {
    entry.dataset.id = conversation;
    if ($("a", entry)) [$("a", entry).href, $("a span", entry).textContent] = [url, title]; // unless it is being renamed
    return entry;
  };
  const heading = fill($("#chat-title .chat-entry") ?? $("#chat-title").appendChild(createEntry()));
  if ($("#search").value || "pinned" in heading.dataset) return;
  const entry = fill(findEntry(conversation) ?? createEntry());
  $(".chats-note", list)?.remove();
  const first = $$("h2", list).find(({ textContent }) => textContent !== "Pinned");
  const today = first?.textContent === "Today" ? first : list.insertBefore(createElement("h2", { textContent: "Today" }), first ?? null);
  today.after(entry);
  $$("h2", list).forEach((other) => other.nextElementSibling?.matches(".chat-entry") || other.remove());
  markCurrent();
}

const actions = {
  menu(button) {
    selectedEntry = button.closest(".chat-entry");
    $("[data-chat=pin]", menu).textContent = "pinned" in selectedEntry.dataset ? "Unpin" : "Pin";
    for (const link of $$("[data-file]", menu)) link.href = getEntryUrl(selectedEntry) + link.dataset.file;
    openMenu(menu, button);
  },

  rename() {
    const [entry, link] = [selectedEntry, selectedEntry.firstChild];
    const old = link.firstChild.textContent;
    const input = createElement("input", { value: old, maxLength: 120, ariaLabel: "Title" });
    const isOpen = selectedEntry.dataset.id === chats.dataset.current;
    input.addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape") input.value = old;
      if (key === "Escape" || (key === "Enter" && !isComposing)) input.blur();
    });
    input.addEventListener("blur", async () => {
      input.replaceWith(link);
      if (!input.value.trim() || input.value === old) return;
      const renamed = await post(`${getEntryUrl(entry)}rename/`, { title: input.value }).catch(showError);
      if (renamed) for (const copy of listEntryCopies(entry)) $("a span", copy).textContent = renamed.title;
      if (renamed && isOpen) document.title = `${renamed.title} · Whetstone`;
    });
    link.replaceWith(input);
    input.select();
    input.focus();
  },

  async pin() {
    const [entry, pinned] = [selectedEntry, !("pinned" in selectedEntry.dataset)];
    await post(`${getEntryUrl(entry)}pin/`, { pinned });
    for (const copy of listEntryCopies(entry)) copy.toggleAttribute("data-pinned", pinned);
    refresh();
  },

  async delete() {
    $("#delete-dialog [data-title]").textContent = $("a span", selectedEntry).textContent;
    if (!(await openDialog($("#delete-dialog")))) return;
    await post(`${getEntryUrl(selectedEntry)}delete/`);
    if (selectedEntry.dataset.id === chats.dataset.current) location.assign($("#new-chat").href);
    else refresh();
  },
};

const showError = (error) => showToast(error.message, "error");

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-chat]");
  if (button) actions[button.dataset.chat](button)?.catch(showError);
});

document.addEventListener("keydown", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  const key = event.key.toLowerCase();
  if (key === "o" && event.shiftKey) {
    event.preventDefault();
    location.assign($("#new-chat").href);
  } else if (key === "k") {
    event.preventDefault();
    if (!chats.checkVisibility()) $("[data-toggle-sidebar]").click();
    $("#search").focus();
  }
});

list.addEventListener("htmx:afterSettle", markCurrent);
markCurrent();
findEntry(chats.dataset.current)?.scrollIntoView({ block: "nearest" });
