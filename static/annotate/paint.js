// Draws a task once, and the state of its answer after every change.

import { listCells, getRating } from "./criteria.js";
import { completeRanking, formatOrdinal, getRank, listUnranked } from "./ranking.js";

const MAX_BUTTONS = 9; // one for each digit key; a criterion with more options gets a select

export const getById = (id) => document.getElementById(id);

/** Out of any field or button, to where keys are commands and the arrows scroll the page. */
export const blurField = () => getById("work").focus({ preventScroll: true });

const cloneTemplate = (id) => getById(id).content.firstElementChild.cloneNode(true);

function fillMessage(node, { html, text, calls }) {
  node.querySelector(".rendered").innerHTML = html; // the server's Markdown, in which a model's HTML is escaped
  node.querySelector(".raw").textContent = [text, calls].filter(Boolean).join("\n\n");
  return node;
}

function buildCriterionRow({ item, criterion }, cell) {
  const row = cloneTemplate("criterion");
  row.firstElementChild.textContent = criterion.label;
  row.setAttribute("aria-label", `${criterion.label}, response ${item + 1}`);
  if (criterion.options.length > MAX_BUTTONS) {
    const select = document.createElement("select");
    select.dataset.cell = cell;
    select.setAttribute("aria-label", row.getAttribute("aria-label"));
    select.append(Object.assign(new Option("Choose one"), { disabled: true }), ...criterion.options.map((option) => new Option(option)));
    row.append(select);
    return row;
  }
  criterion.options.forEach((option, index) => {
    const button = Object.assign(cloneTemplate("option"), { textContent: option });
    button.dataset.item = cell * 10 + index; // A command carries one number, and a row has at most 9 buttons.
    if (typeof option === "string") button.append(" ", Object.assign(document.createElement("kbd"), { textContent: index + 1 }));
    row.append(button);
  });
  return row;
}

export function renderTask(card) {
  const size = card.responses.length;
  const turns = card.context.map((message) => {
    const turn = fillMessage(cloneTemplate("turn"), message);
    turn.dataset.role = turn.querySelector(".turn-role").textContent = message.role;
    return turn;
  });
  const responses = card.responses.map((response, item) => {
    const node = fillMessage(cloneTemplate("response"), response);
    node.dataset.item = item;
    node.setAttribute("aria-label", `Response ${item + 1}`);
    node.querySelector(".chip").textContent = item + 1;
    if (size > 1) node.querySelector(".chip").dataset.drag = node.querySelector(".grip").dataset.drag = item;
    node.querySelector(".cut-off").hidden = response.complete;
    for (const button of node.querySelectorAll("[data-label]")) {
      button.setAttribute("aria-label", button.dataset.label.replace("#", item + 1));
    }
    return node;
  });
  listCells(card).forEach((cell, index) => responses[cell.item].querySelector(".criteria").append(buildCriterionRow(cell, index)));
  getById("rate").hidden = !card.criteria.length;
  getById("offered-tools").innerHTML = card.tools;
  getById("calls-box").hidden = !card.tools && !card.responses.some(({ calls }) => calls);
  getById("turns").replaceChildren(...turns);
  getById("responses").replaceChildren(...responses);
  getById("owner-note").hidden = !card.note;
  getById("owner-note").lastElementChild.textContent = card.note;
  getById("desk").dataset.size = size;
}

function buildChip(item) {
  const node = cloneTemplate("chip");
  node.textContent = item + 1;
  node.dataset.item = node.dataset.drag = item;
  node.setAttribute("aria-label", `Response ${item + 1}`);
  return node;
}

function renderRanking(tiers, size) {
  const unranked = listUnranked(tiers, size);
  const tierNodes = (unranked.length ? [...tiers, []] : tiers).map((tier, rank) => {
    const tierNode = cloneTemplate("rung");
    for (const target of tierNode.querySelectorAll("[data-drop]")) target.dataset.place = rank;
    const slot = tierNode.querySelector(".slot");
    slot.firstElementChild.textContent = formatOrdinal(rank);
    slot.dataset.drop = tier.length ? "join" : "insert";
    slot.append(...tier.map(buildChip));
    return tierNode;
  });
  const focused = getById("ladder").contains(document.activeElement) && document.activeElement.dataset.item;
  getById("rungs").replaceChildren(...tierNodes);
  getById("pool").replaceChildren(...unranked.map(buildChip));
  Object.assign(getById("pool").dataset, { drop: unranked.length ? "remove" : "insert", place: tiers.length });
  getById("tie-rest").hidden = !unranked.length;
  if (focused) getById("ladder").querySelector(`[data-item="${focused}"]`).focus();
}

/** `current` is the cell that the next number key rates, or -1. */
export function renderRatings(card, ratings, current) {
  const rows = getById("responses").querySelectorAll(".criterion");
  listCells(card).forEach((cell, index) => {
    const picked = cell.criterion.options.indexOf(getRating(ratings, cell));
    rows[index].querySelectorAll("button").forEach((button, option) => button.setAttribute("aria-pressed", option === picked));
    const select = rows[index].querySelector("select");
    if (select) select.selectedIndex = picked + 1;
    rows[index].classList.toggle("current", index === current);
  });
  rows[current]?.querySelector("select")?.focus({ preventScroll: true });
  rows[current]?.scrollIntoView({ block: "nearest" });
}

export function renderAnswer(state, size) {
  const tiers = completeRanking(state.tiers, size);
  for (const [item, node] of [...getById("responses").children].entries()) {
    const rank = getRank(tiers, item);
    const flagged = state.flagged.includes(item);
    node.dataset.place = rank;
    node.classList.toggle("flagged", flagged);
    const name = size === 1 ? "Good as it is" : formatOrdinal(rank) + (tiers[rank]?.length > 1 ? ", tied" : "");
    node.querySelector(".place").textContent = rank < 0 ? "" : name;
    node.querySelector(".chip").setAttribute("aria-pressed", rank >= 0);
    node.querySelector("[data-do=flag]").setAttribute("aria-pressed", flagged);
    node.querySelector("[data-do=tie]").disabled = rank === 0 || !tiers.length;
  }
  renderRanking(tiers, size);
  getById("rewrite-removed").hidden = !state.removed || !getById("rewrite-box").hidden;
  getById("approve").setAttribute("aria-pressed", tiers.length > 0);
  getById("all-bad").setAttribute("aria-pressed", state.all_bad);
  getById("desk").classList.toggle("all-bad", state.all_bad);
  getById("spoken").textContent = tiers
    .map((tier, rank) => `${formatOrdinal(rank)}: response ${tier.map((item) => item + 1).join(" and ")}`)
    .join(". ");
}

/** One line above the buttons, until the next change. */
export function showNotice(text = "") {
  getById("notice").textContent = text;
}
