// An admin's verdict on one task. The desk fills a hidden field of an ordinary form.

import { Desk, toDeskState } from "./desk.js";
import { listenForCommands } from "./keys.js";
import { getById } from "./paint.js";
import { BrowserStore } from "./server.js";

const card = JSON.parse(getById("card").textContent);
const form = getById("verdict");
const drafts = new BrowserStore(`${getById("work").dataset.storagePrefix}:verdict`);
const desk = new Desk(() => drafts.put(card.id, { ...desk.state, over: card.settled }));

// A draft is dropped only once a later verdict is known to be saved.
if (drafts.get(card.id)?.over !== card.settled) drafts.remove(card.id);
desk.show(card, drafts.get(card.id) ?? (card.answer && toDeskState(card.answer)));

function send(action) {
  const answer = desk.buildAnswer();
  if (!answer) return;
  form.elements.answer.value = JSON.stringify(answer);
  form.elements.outcome.value = action;
  form.submit();
}

listenForCommands((command, item) => {
  if (command === "submit") send(form.elements.outcome.value);
  else if (command === "settled" || command === "gold") send(command);
  else if (command === "skip") getById("pass").click();
  else if (command === "take-rewrite") desk.replaceRewrite(card.rewrites[item]);
  else desk.run(command, item);
});
