// The chat page: the message box, the header and the shortcuts.
import { showToast } from "../base.js";
import { followBottom, growWithText, createRequestKey, submitOnEnter } from "../replies/composer.js";
import { getAttachmentIds, isUploading, removeAttachments } from "./attachments.js";
import { $, $$, createElement } from "./controls.js";
import { openEditor, reopenEditors, showError } from "./messages.js";
import { moveToTop } from "./sidebar.js";
import { sendRequest, getConversationId, hiddenReplies, following, showEarlier, socket, thread } from "./thread.js";

const text = $("#text");
const scroller = $("#scroller");
const resizeTextarea = growWithText(text);
const scrollToBottom = followBottom(scroller, $(".column", scroller), (atBottom) => ($("#to-bottom").hidden = atBottom));
let unsent = null; // the message that the server does not have yet

// What is typed outlasts a reload. So does a message until the server has it, with the key that keeps it single.
const getDraftKey = () => `draft ${thread.dataset.owner} ${$("[data-message]", thread) ? getConversationId() : "new"}`;
let draft = JSON.parse(sessionStorage.getItem(getDraftKey())) ?? { text: "" };

const prependUnsent = (typed) => (typed ? { text: `${unsent.text}\n${typed}` } : unsent);

function setDraft(value, key) {
  if (text.value !== value) text.value = value;
  draft = { text: value, key };
  sessionStorage.setItem(getDraftKey(), JSON.stringify(unsent ? prependUnsent(value) : draft));
  resizeTextarea();
}

async function send() {
  const message = text.value.toWellFormed();
  const maxLength = Number(text.dataset.most);
  if (!message.trim() || unsent || following.size) return;
  if (message.length > 2 * maxLength) return showToast(`The message is longer than ${maxLength.toLocaleString("en")} characters. Shorten it.`, "error");
  if (!$("#model").value) return showToast("No model is ready to answer yet.", "error");
  if (isUploading()) return showToast("Wait until the attachments have been read.", "error");
  const attachments = getAttachmentIds();
  const [name, key] = [getDraftKey(), draft.key ?? createRequestKey()];
  const after = Number($$("[data-message]", thread).at(-1)?.dataset.message) || null;
  const pending = createElement("div", { className: "message user pending" });
  pending.append(createElement("div", { className: "bubble text", dir: "auto", textContent: message }));
  unsent = { text: message, key };
  setDraft("");
  thread.append(pending);
  scrollToBottom();
  try {
    const view = await sendRequest("send", { text: message, after, key, attachments });
    removeAttachments(attachments);
    unsent = null;
    sessionStorage.removeItem(name);
    setDraft(text.value);
    moveToTop(view);
    $("#unavailable")?.remove();
  } catch (error) {
    pending.remove();
    const restored = prependUnsent(text.value);
    unsent = null;
    setDraft(restored.text, restored.key);
    showError(error);
  }
}

// A page that is reloaded before the answer to its message comes has that message in the box, though the server may too.
async function clearDeliveredDraft() {
  const restored = draft;
  if (!restored.key) return;
  const { saved } = await socket.call("is_saved", { key: restored.key });
  if (!saved || draft !== restored) return;
  setDraft("");
  removeAttachments(getAttachmentIds());
}

const stop = () => Promise.all([...following.keys(), ...hiddenReplies].map((reply) => socket.stop(reply))).catch(showError);
const refresh = () => getConversationId() && sendRequest("view").catch(showError);

function showState() {
  const model = $("#model").selectedOptions[0]?.dataset ?? {};
  const continues = "continues" in model;
  const hadFocus = document.activeElement.closest("#composer button");
  $("#send").hidden = following.size > 0;
  $("#stop").hidden = !following.size && !hiddenReplies.size;
  if (hadFocus?.hidden && !matchMedia("(pointer: coarse)").matches) text.focus();
  $("#continues").hidden = !continues;
  $("#private").hidden = continues;
  $("#suggestions").hidden = continues || !$("#model").value;
  $("#problems").replaceChildren($("#picker-problems").content.cloneNode(true));
  text.placeholder = continues ? "Write the start of a text" : "Send a message";
  showContext(Number(model.context));
}

// A reply that was stopped does not know the size of its prompt.
function showContext(limit) {
  const replies = $$(":scope > article > footer[data-prompt]", thread);
  const used = replies.reduce((sum, { dataset }) => (Number(dataset.prompt) || sum) + Number(dataset.tokens), 0);
  const [bar, label] = $("#context").children;
  $("#context").hidden = !used;
  Object.assign(bar, { hidden: !limit, max: limit || 1, value: used });
  label.textContent = `${[used, limit].filter(Boolean).map((number) => number.toLocaleString("en")).join(" / ")} tokens`;
}

// A search result's address names its message, which may be far up or on another branch.
async function goToMessage() {
  const id = /^#m(\d+)$/.exec(location.hash)?.[1];
  if (!id) return;
  history.replaceState(null, "", location.pathname);
  if (!$(`#m${id}`)) await sendRequest("reveal", { message: Number(id) });
  while (!$(`#m${id}`) && !$("#earlier").hidden) await showEarlier();
  $(`#m${id}`)?.scrollIntoView({ block: "start" });
}

thread.addEventListener("change", ({ detail }) => {
  if (!detail) return; // a form field's own event
  if (detail.url) {
    if (location.pathname !== detail.url) history.replaceState(null, "", detail.url);
    document.title = `${detail.title} · Whetstone`;
    reopenEditors();
  } else if (detail instanceof Element) {
    $("#spoken").textContent = $(".notice", detail)?.textContent ?? $(".markdown", detail).innerText.slice(0, 2000);
  }
  showState();
});

let warning;
socket.addEventListener("offline", async () => {
  warning ??= setTimeout(() => ($("#connection").hidden = false), 1500);
  // A browser does not tell why a socket was refused. What was typed is still there after signing in again.
  const probe = await fetch("/chat/picker/").catch(() => null);
  if (probe?.status === 401) location.reload();
});
socket.addEventListener("online", () => {
  warning = clearTimeout(warning);
  $("#connection").hidden = true;
  refresh();
});
socket.addEventListener("notice", refresh);

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
text.addEventListener("input", () => setDraft(text.value));
text.addEventListener("keydown", (event) => {
  const last = $$("article.user", thread).at(-1);
  if (event.key !== "ArrowUp" || text.value || event.isComposing || !last) return;
  event.preventDefault();
  openEditor(last, "edit");
});
$("#suggestions").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  setDraft(target.textContent);
  send();
  text.focus();
});
$("#stop").addEventListener("click", stop);
$("#to-bottom").addEventListener("click", scrollToBottom);
$("#open-keys").addEventListener("click", () => $("#keys-dialog").showModal());
$("#earlier").addEventListener("click", async () => {
  const first = thread.firstElementChild;
  await showEarlier().catch(showError);
  first.scrollIntoView({ block: "center" });
});
$("#open-settings").addEventListener("click", async () => {
  await htmx.ajax("GET", `/chat/${getConversationId() ? `${getConversationId()}/` : ""}settings/?${new URLSearchParams({ model: $("#model").value })}`, "#settings");
  if ($("#settings form")) $("#settings-dialog").showModal();
});
document.addEventListener("settings-saved", () => {
  $("#settings-dialog").close();
  showToast("Settings saved");
});

// While models are being prepared the picker renews itself. It then moves to the default, unless a model was chosen.
const header = $(".chat-head");
let modelChosen = Boolean(location.search);
header.addEventListener("change", () => {
  modelChosen = true;
  $("#unavailable")?.remove();
  showState();
});
header.addEventListener("htmx:configRequest", ({ detail }) => {
  if (!modelChosen && !getConversationId() && !text.value) detail.parameters.model = "";
});
header.addEventListener("htmx:beforeSwap", ({ detail }) => (detail.shouldSwap &&= document.activeElement !== $("#model")));
header.addEventListener("htmx:afterSettle", showState);

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && (event.ctrlKey || event.metaKey)) $("#keys-dialog").showModal();
  if (event.key !== "Escape" || event.isComposing || $("dialog[open], :popover-open") || event.target.matches("input")) return;
  if (event.shiftKey) text.focus();
  else stop();
});

submitOnEnter(text);
setDraft(text.value || draft.text, draft.key);
clearDeliveredDraft().catch(showError);
showState();
scrollToBottom();
reopenEditors();
goToMessage().catch(showError);
addEventListener("hashchange", () => goToMessage().catch(showError));
