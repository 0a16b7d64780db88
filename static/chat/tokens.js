// The token view: a reply coloured by surprisal, where choosing an alternative starts a branch.
import { showToast } from "../base.js";
import { $, createElement, openMenu } from "./controls.js";
import { sendRequest, getConversationId, socket } from "./thread.js";

const menu = $("#token-menu");
const showWhitespace = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +| +$/g, (spaces) => "·".repeat(spaces.length));
const formatPercent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

export async function toggleTokens(article, button) {
  const open = $(".token-view", article);
  if (open) open.remove();
  else article.prepend(await buildTokenView(article, button));
  $(".markdown", article).hidden = !open;
  button.ariaPressed = !open;
}

async function buildTokenView(article, button) {
  const message = Number(article.dataset.message);
  button.disabled = true;
  const { model, tokens } = await socket.call("tokens", { conversation: getConversationId(), message }).finally(() => (button.disabled = false));
  const spans = tokens.map(({ text, shade }, index) =>
    createElement("span", { className: `token shade-${shade}`, textContent: text, role: "button", ariaLabel: showWhitespace(text), tabIndex: index ? -1 : 0 }),
  );
  const text = createElement("p", { className: "text", dir: "auto" });
  for (const span of spans) text.append(span);

  function showAlternatives(index) {
    const { bits, top } = tokens[index];
    const before = tokens.slice(0, index).map((token) => token.text).join("");
    const choices = top.map(([other, share]) => {
      const choice = createElement("button", { type: "button", disabled: !other || other.includes("\ufffd") });
      choice.append(createElement("code", { textContent: other ? showWhitespace(other) : "end" }), createElement("span", { textContent: formatPercent(share) }));
      choice.onclick = () => sendRequest("fork", { message, model, text: before + other }).catch((error) => showToast(error.message, "error"));
      return choice;
    });
    const title = `“${showWhitespace(tokens[index].text)}”: ${formatPercent(2 ** -bits)}, ${bits.toFixed(1)} bits`;
    menu.replaceChildren(createElement("h2", { textContent: title }), ...choices, createElement("h2", { textContent: "Choose one to branch from here." }));
    openMenu(menu, spans[index]);
  }

  text.addEventListener("click", ({ target }) => spans.includes(target) && showAlternatives(spans.indexOf(target)));
  text.addEventListener("keydown", (event) => {
    const index = spans.indexOf(event.target);
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step) spans[index + step]?.focus();
    else if (event.key === "Enter" || event.key === " ") showAlternatives(index);
    else return;
    event.preventDefault();
  });

  const legend = $("#token-legend").content.cloneNode(true);
  $("[data-mean]", legend).textContent = (tokens.reduce((sum, { bits }) => sum + bits, 0) / (tokens.length || 1)).toFixed(1);
  const view = createElement("div", { className: "token-view" });
  view.append(text, legend);
  return view;
}
