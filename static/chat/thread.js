// The branch on show. Every request is answered with the parts that the page lacks (webapp/chat/thread.py).
import { createRequestKey } from "../replies/composer.js";
import { $, $$, createElement } from "./controls.js";
import { ReplySocket } from "../replies/socket.js";

const PAGE_SIZE = 30;

export const thread = $("#thread");
export const socket = new ReplySocket("/chat/socket/");
export const following = new Map(); // reply -> its article
export const hiddenReplies = new Set(); // replies being written on branches that are not on show
const pendingRequests = new Map();
let count = PAGE_SIZE;
let queue = Promise.resolve();

// Fires "change" on `thread`; `detail` is the server's answer, the article of a reply that has ended, or empty.
const dispatchChange = (detail) => thread.dispatchEvent(new CustomEvent("change", { detail }));
const parseHtml = (html) => createElement("template", { innerHTML: html }).content.firstElementChild;
export const getConversationId = () => Number(thread.dataset.conversation) || null;

// One at a time, so that each answer is about the parts that the page has. A request that is repeated before its
// answer has come, as by an impatient second click, is the same request.
export function sendRequest(name, fields = {}) {
  const request = JSON.stringify([name, fields]);
  if (name !== "view" && pendingRequests.has(request)) return pendingRequests.get(request);
  const model = $("#model").value;
  const response = queue.then(async () => {
    const previousParts = new Map($$(":scope > [data-stamp]", thread).map((part) => [part.dataset.stamp, part]));
    const common = { conversation: getConversationId(), model, key: createRequestKey(), have: [...previousParts.keys()], count };
    const view = await socket.call(name, { ...common, ...fields });
    show(view, previousParts);
    return view;
  });
  pendingRequests.set(request, response);
  queue = response.catch(() => {}).then(() => pendingRequests.delete(request));
  return response;
}

function show(view, previousParts) {
  // A reply may have ended here while the answer was on its way, and so have its new stamp already.
  const currentParts = new Map($$(":scope > [data-stamp]", thread).map((part) => [part.dataset.stamp, part]));
  const parts = view.parts.map(([stamp, html]) => previousParts.get(stamp) ?? currentParts.get(stamp) ?? parseHtml(html));
  for (const old of [...thread.children]) if (!parts.includes(old)) old.remove();
  parts.forEach((part, index) => thread.children[index] === part || thread.insertBefore(part, thread.children[index] ?? null));
  thread.dataset.conversation = view.conversation;
  $("#earlier").hidden = !view.earlier;
  count = Math.max(count, parts.length + 2); // what has been on show stays when the chat grows
  followWriting(view.elsewhere);
  dispatchChange(view);
}

function followWriting(hidden = []) {
  for (const reply of hiddenReplies) socket.unfollow(reply);
  hiddenReplies.clear();
  for (const [reply, article] of following) {
    if (article.isConnected) continue;
    following.delete(reply);
    socket.unfollow(reply);
  }
  for (const article of $$(".writing", thread)) {
    const reply = Number(article.dataset.message);
    if (following.has(reply)) continue;
    following.set(reply, article);
    socket.follow(reply, $(".markdown", article)).then((ending) => finishReply(reply, article, ending));
  }
  for (const reply of hidden) {
    hiddenReplies.add(reply);
    socket.follow(reply, createElement("div")).then(() => hiddenReplies.delete(reply) && dispatchChange({}));
  }
}

function finishReply(reply, article, { footer, stamp, error }) {
  following.delete(reply);
  article.classList.remove("writing");
  $("footer", article).replaceWith(footer ? parseHtml(footer) : createElement("p", { className: "notice error", textContent: error }));
  if (article.dataset.stamp) article.dataset.stamp = stamp;
  dispatchChange(article);
}

export function showEarlier() {
  count += 2 * PAGE_SIZE;
  return sendRequest("view");
}

followWriting();
