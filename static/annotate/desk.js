// The answer to the task on the screen, and the commands that change it. Annotating and reviewing share it.

import * as criteria from "./criteria.js";
import { enableDrag } from "./drag.js";
import { getById, blurField, renderAnswer, renderRatings, renderTask, showNotice } from "./paint.js";
import * as ranking from "./ranking.js";

const FIELDS = ["rewrite", "rewrite_calls", "comment"];
const EMPTY_STATE = { tiers: [], all_bad: false, flagged: [], rewrite: "", rewrite_calls: "", comment: "", criteria: {}, removed: null };

const normalizeWhitespace = (text) => text.trim().split(/\s+/).join(" ");

const getAnswerKey = (text, calls) => `${normalizeWhitespace(text)}\n${normalizeWhitespace(calls)}`;

export const toDeskState = ({ ranks, ...rest }) => ({ ...rest, tiers: ranking.fromRanks(ranks) });

export class Desk {
  card = null;
  state = EMPTY_STATE;
  #history = [];
  #flagging = false;
  #cell = -1; // of the criteria, while number keys rate them
  #onChange;

  constructor(onChange = () => {}) {
    this.#onChange = onChange;
    for (const name of FIELDS) {
      getById(name).addEventListener("input", () => this.#set({ [name]: getById(name).value }));
    }
    getById("responses").addEventListener("change", ({ target }) => this.#rate(Number(target.dataset.cell), target.selectedIndex - 1, false));
    // Typing picks a label in a select, and Enter moves on to the next criterion.
    getById("responses").addEventListener("keydown", (event) => {
      const { target, key, ctrlKey, metaKey } = event;
      if (key !== "Enter" || ctrlKey || metaKey || !target.matches("select")) return;
      event.preventDefault();
      event.stopPropagation();
      this.#rate(Number(target.dataset.cell), target.selectedIndex - 1, true);
      if (this.#cell < 0) blurField(); // after the last criterion, Enter submits
    });
    enableDrag(getById("desk"), (item, { dataset }) => {
      const tiers = ranking.completeRanking(this.state.tiers, this.size);
      this.#applyUndoableChange({ tiers: ranking[dataset.drop](tiers, item, Number(dataset.place)) });
    });
    this.#showRaw(localStorage.getItem("annotate:raw") === "true");
    // Guidelines start open, and again whenever they change.
    const guidelines = getById("guidelines");
    const closed = `${getById("work").dataset.storagePrefix}:closed`;
    if (!guidelines) return;
    guidelines.open = localStorage.getItem(closed) !== guidelines.textContent;
    guidelines.addEventListener("toggle", () => localStorage.setItem(closed, guidelines.open || guidelines.textContent));
  }

  get size() {
    return this.card.responses.length;
  }

  show(card, state) {
    this.card = card;
    getById("desk").hidden = !card;
    if (!card) return blurField();
    this.state = { ...EMPTY_STATE, ...state };
    this.#history = [];
    this.#flagging = false;
    this.#cell = -1;
    renderTask(card);
    this.#fillFields();
    this.#render();
    blurField();
    // In a long conversation, begin at the turn that the responses answer.
    getById("work").scrollIntoView();
    if (card.context.length > 2) getById("turns").lastElementChild.scrollIntoView({ block: "center" });
  }

  get #hasRewrite() {
    return Boolean(this.state.rewrite.trim() || this.state.rewrite_calls.trim());
  }

  get #isRewriteUnchanged() {
    const rewriteKey = getAnswerKey(this.state.rewrite, this.state.rewrite_calls);
    return this.card.responses.some(({ text, calls }) => getAnswerKey(text, calls) === rewriteKey);
  }

  get #unrated() {
    return criteria.findFirstUnrated(this.card, this.state.criteria);
  }

  /** Why the answer cannot be sent yet, or "". */
  get problem() {
    const { tiers, all_bad, rewrite_calls } = this.state;
    if (this.#hasRewrite && this.#isRewriteUnchanged) return "The rewrite is still the same as a response. Change it or remove it.";
    try {
      JSON.parse(rewrite_calls.trim() || "[]");
    } catch (error) {
      return `The tool calls are not valid JSON: ${error.message}`;
    }
    if (ranking.toRanks(tiers, this.size) || (!tiers.length && (all_bad || this.#hasRewrite))) return "";
    if (this.size === 1) return "Mark the response as good or bad, or rewrite it.";
    const remaining = ranking.listUnranked(tiers, this.size).map((item) => item + 1);
    return `Give ${new Intl.ListFormat("en").format(remaining.map(String))} a place first.`;
  }

  /** The answer to send, or null after saying what is missing. */
  buildAnswer() {
    showNotice(this.problem);
    if (this.problem) return null;
    if (this.#unrated >= 0) return this.#rateFrom(this.#unrated) ?? null;
    const { tiers, all_bad, flagged, rewrite, rewrite_calls, comment } = this.state;
    const ranks = ranking.toRanks(tiers, this.size) ?? [];
    const ratings = criteria.setRating(this.card, this.state.criteria);
    return { ranks, all_bad, flagged, rewrite, rewrite_calls, comment, criteria: ratings };
  }

  run(command, item) {
    if (command === "pick" && this.#cell >= 0) return this.#rate(this.#cell, item, true);
    if (command === "undo" && this.#cell > 0) return this.#rateFrom(this.#cell - 1);
    if (this.#cell >= 0) this.#rateFrom(-1);
    if (command === "option") return this.#rate(Math.floor(item / 10), item % 10, false);
    if (command === "pick") command = "place";
    if (item >= this.size) return;
    if (this.#flagging && command === "place") command = "flag";
    if (this.#flagging) showNotice();
    this.#flagging = false;
    const { tiers, flagged, all_bad } = this.state;
    const isSingle = this.size === 1; // then "good" and "bad" exclude each other
    switch (command) {
      case "place":
        return this.#applyUndoableChange({ tiers: ranking.toggle(tiers, item), all_bad: all_bad && !isSingle });
      case "tie":
        return isSingle || this.#applyUndoableChange({ tiers: ranking.tie(tiers, item) });
      case "tie-rest":
        return isSingle || this.#applyUndoableChange({ tiers: ranking.tieRest(tiers, this.size) });
      case "all-bad":
        return this.#applyUndoableChange({ all_bad: !all_bad, tiers: isSingle ? [] : tiers });
      case "flag":
        return this.#applyUndoableChange({ flagged: flagged.includes(item) ? flagged.filter((i) => i !== item) : [...flagged, item] });
      case "flag-next":
        this.#flagging = true;
        return showNotice("Flag which response? Press its number.");
      case "rate":
        return this.card.criteria.length && this.#rateFrom(Math.max(this.#unrated, 0));
      case "undo":
        return this.#undo();
      case "rewrite":
        return this.#rewrite(Number.isInteger(item) ? item : isSingle ? 0 : tiers[0]?.[0]);
      case "write":
        return this.open("rewrite");
      case "comment":
        return this.open("comment");
      case "remove-rewrite":
        return this.replaceRewrite({ text: "", calls: "" });
      case "restore-rewrite":
        return this.replaceRewrite(this.state.removed);
      case "leave":
        return blurField();
      case "raw":
        return this.#showRaw(!getById("desk").classList.contains("show-raw"));
      case "guidelines":
        return getById("guidelines")?.toggleAttribute("open") && getById("guidelines").scrollIntoView({ block: "nearest" });
      case "help":
        return getById("help").showModal();
    }
  }

  /** Put the cursor in a text field. */
  open(name) {
    getById(`${name}-box`).hidden = false;
    const field = name === "rewrite" && !this.state.rewrite && this.state.rewrite_calls ? "rewrite_calls" : name;
    this.#render();
    getById(field).focus({ preventScroll: true });
    getById(field).scrollIntoView({ block: "center" });
  }

  /** What was typed before is kept as `removed`, for undo and for "Bring it back". */
  replaceRewrite({ text, calls }) {
    const { rewrite, rewrite_calls } = this.state;
    const removed = this.#hasRewrite ? { text: rewrite, calls: rewrite_calls } : null;
    if (removed) this.#history.push({ rewrite, rewrite_calls, removed: null });
    this.state = { ...this.state, rewrite: text, rewrite_calls: calls, removed };
    this.#fillFields();
    this.#set({});
    if (this.#hasRewrite) this.open("rewrite");
  }

  #rewrite(item) {
    if (this.#hasRewrite && !this.#isRewriteUnchanged) return this.open("rewrite"); // never replace what somebody has typed
    if (item === undefined) return showNotice("Pick the best response first, or press W to write your own.");
    this.replaceRewrite(this.card.responses[item]);
  }

  #undo() {
    const before = this.#history.pop() ?? { tiers: this.state.tiers.slice(0, -1) };
    if ("rewrite" in before && this.#hasRewrite && !this.#isRewriteUnchanged) return this.#undo(); // It would replace newer typing.
    this.state = { ...this.state, ...before };
    if ("rewrite" in before) this.#fillFields();
    this.#set({});
  }

  #rateFrom(cell) {
    this.#cell = cell;
    if (cell >= 0) blurField();
    this.#render();
    const currentCell = criteria.listCells(this.card)[cell];
    showNotice(currentCell && `Rate response ${currentCell.item + 1} on “${currentCell.criterion.label}”.`);
  }

  #rate(index, option, shouldAdvance) {
    const all = criteria.listCells(this.card);
    const rating = all[index].criterion.options[option];
    if (rating === undefined) return;
    this.#applyUndoableChange({ criteria: criteria.setRating(this.card, this.state.criteria, all[index], rating) });
    if (shouldAdvance) this.#rateFrom(index + 1 < all.length ? index + 1 : this.#unrated);
  }

  #fillFields() {
    for (const name of FIELDS) getById(name).value = this.state[name];
    getById("rewrite-box").hidden = !this.#hasRewrite;
    getById("comment-box").hidden = !this.state.comment;
  }

  #showRaw(raw) {
    getById("desk").classList.toggle("show-raw", raw);
    getById("raw").setAttribute("aria-pressed", raw);
    localStorage.setItem("annotate:raw", raw);
  }

  /** A change that undo takes back. Text fields have the browser's own undo. */
  #applyUndoableChange(change) {
    const { tiers, all_bad, flagged, criteria } = this.state;
    this.#history.push({ tiers, all_bad, flagged, criteria });
    this.#set(change);
  }

  #set(change) {
    this.state = { ...this.state, ...change };
    showNotice();
    this.#render();
    this.#onChange();
  }

  #render() {
    renderAnswer(this.state, this.size);
    renderRatings(this.card, this.state.criteria, this.#cell);
    getById("submit").classList.toggle("primary", !this.problem && this.#unrated < 0);
  }
}
