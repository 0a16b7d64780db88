// The buttons under a message.
import { copyText, showToast } from "../base.js";
import { growWithText, submitOnEnter } from "../replies/composer.js";
import { $, $$, openDialog, createElement, openMenu } from "./controls.js";
import { sendRequest, thread } from "./thread.js";
import { toggleTokens } from "./tokens.js";

let menuArticle;
let commentMessageId; // the message that the feedback dialog's comment is about

const getMessageId = (article) => Number(article.dataset.message);
const getMessageText = (article) => $(".bubble", article)?.textContent ?? $("footer", article).dataset.source;
const sendMessageAction = (name, article, fields) => sendRequest(name, { message: getMessageId(article), ...fields });
export const showError = (error) => showToast(error.message, "error");

function nameSharedAttachments(article, container) {
  const names = $("footer", article).dataset.attachments;
  const notice = $("[data-shared-attachments]", container);
  if (notice) notice.textContent = names ? `It includes text from your attachments: ${names}.` : "";
}

const getEditorKey = (article) => `editor ${thread.dataset.owner} ${getMessageId(article)}`;

// An open editor outlasts a reload, and a message that is shown anew.
export function reopenEditors() {
  for (const article of $$("article.message", thread)) {
    const savedEditor = JSON.parse(sessionStorage.getItem(getEditorKey(article)));
    if (savedEditor) openEditor(article, savedEditor.purpose, savedEditor.text);
  }
}

// `purpose` is "edit", for one's own message, or "rewrite", for a model's.
export function openEditor(article, purpose, text = getMessageText(article)) {
  if ($(".editor", article)) return;
  const form = $("#editor").content.firstElementChild.cloneNode(true);
  const textarea = $("textarea", form);
  for (const part of $$("[data-for]", form)) if (part.dataset.for !== purpose) part.remove();
  nameSharedAttachments(article, form);
  const close = () => {
    sessionStorage.removeItem(getEditorKey(article));
    form.remove();
    $("#text").focus();
  };
  textarea.value = text;
  textarea.addEventListener("input", () => sessionStorage.setItem(getEditorKey(article), JSON.stringify({ purpose, text: textarea.value })));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.inert) return;
    form.inert = true;
    await sendMessageAction(purpose, article, { text: textarea.value.toWellFormed() }).then(close, showError);
    form.inert = false;
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    close();
  });
  $("[data-cancel]", form).addEventListener("click", close);
  article.append(form);
  if (purpose === "edit") submitOnEnter(textarea);
  growWithText(textarea);
  textarea.focus();
}

const actions = {
  copy: (article) => copyText(getMessageText(article)),
  edit: (article) => openEditor(article, "edit"),
  rewrite: (article) => openEditor(article, "rewrite"),
  compare: (article) => sendMessageAction("regenerate", article, { compare: true }),
  keep: (article, button) => sendMessageAction("pick", article, { share: "share" in button.dataset }),
  withdraw: (article) => sendMessageAction("withdraw", article),
  tokens: toggleTokens,

  regenerate(article, { dataset: { model } }) {
    if (model) $("#model").value = model;
    return sendMessageAction("regenerate", article);
  },

  // With the model that began it, where that is still on offer.
  continue(article) {
    const { model } = $("footer", article).dataset;
    const partialText = $(".markdown", article).textContent;
    return sendMessageAction("continue", article, partialText && $$("#model :enabled").some(({ value }) => value === model) ? { model } : {});
  },

  async switch(article, { dataset, title }) {
    await sendRequest("switch", { message: Number(dataset.to) });
    const buttons = $$(`#m${dataset.to} .branches :enabled`);
    (buttons.find((button) => button.title === title) ?? buttons[0])?.focus();
  },

  async rate(article, button) {
    if (button.ariaPressed === "true") return sendMessageAction("withdraw", article);
    const liked = "liked" in button.dataset;
    $("#rate-dialog [data-verdict]").textContent = liked ? "good" : "bad";
    nameSharedAttachments(article, $("#rate-dialog"));
    if (commentMessageId !== getMessageId(article)) $("#comment").value = "";
    commentMessageId = getMessageId(article);
    if (!(await openDialog($("#rate-dialog")))) return;
    await sendMessageAction("rate", article, { liked, comment: $("#comment").value.toWellFormed() });
    $("#comment").value = "";
    showToast("Shared. Thank you.");
  },

  menu(article, button) {
    menuArticle = article;
    const choices = $$("#model :enabled").map(({ value }) => {
      const choice = createElement("button", { type: "button", textContent: value });
      Object.assign(choice.dataset, { do: "regenerate", model: value });
      return choice;
    });
    $("#other-models").replaceChildren(...choices);
    openMenu($("#reply-menu"), button);
  },
};

thread.addEventListener("submit", (event) => {
  if (!event.target.matches(".tool-results")) return;
  event.preventDefault();
  const results = $$("textarea", event.target).map(({ value }) => value.toWellFormed());
  sendMessageAction("tool_results", event.target.closest(".message"), { results }).catch(showError);
});

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-do]");
  if (button) actions[button.dataset.do](button.closest(".message") ?? menuArticle, button)?.catch(showError);
});
