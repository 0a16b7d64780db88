// The annotator's loop. Submitting shows the next task at once, while the answer waits in the browser until it is saved.

import { showToast } from "../base.js";
import { Desk, toDeskState } from "./desk.js";
import { listenForCommands } from "./keys.js";
import { getById, showNotice } from "./paint.js";
import { RequestRefusedError, BrowserStore, post } from "./server.js";

const RETRY_MS = 3000;
const POLL_MS = 5000;
const DRAFT_MS = 1000;
const DISCARDED = { discarded: true }; // in place of a draft, until the server has deleted its copy

const { url, storagePrefix } = getById("work").dataset;
const outbox = new BrowserStore(`${storagePrefix}:outbox`);
const drafts = new BrowserStore(`${storagePrefix}:draft`);
const desk = new Desk(saveDraft);

let leased = []; // leased tasks; the first is the current one
let amending = null; // an earlier task, shown in front of the leased ones
let status = "loading"; // why there is no leased task, when there is none
let isPreviousRequested = false;
let queuedCommands = []; // commands given before their task arrived
let refused = false; // the server refused the latest change, so it must not be shown as saved
let syncing = false;
let timer = null;
let seconds = 0;
let visibleSince = null;

function measureVisibleSeconds() {
  const now = performance.now();
  if (visibleSince !== null) seconds += (now - visibleSince) / 1000;
  visibleSince = document.hidden ? null : now;
  return seconds;
}

function saveDraft() {
  const draft = { ...desk.state, seconds: measureVisibleSeconds() };
  desk.card.draft = JSON.stringify(draft);
  drafts.put(desk.card.id, draft);
  refused = false;
  getById("saved").textContent = "Saving…";
  scheduleSync(DRAFT_MS);
}

function findDraft(card) {
  const draft = drafts.get(card.id) ?? JSON.parse(card.draft || "null");
  return draft?.discarded ? null : draft;
}

/** Leave an earlier answer as it was. A task that was skipped has no answer, and keeps its draft. */
function cancelAmendment() {
  if (amending.answer) {
    drafts.put(amending.id, DISCARDED);
    refused = false;
  }
  amending = null;
  showNotice();
  show();
  sync();
}

function show() {
  const card = amending ?? leased[0] ?? null;
  const loading = !card && (status === "loading" || outbox.listIds().length > 0);
  for (const node of document.querySelectorAll("[data-status]")) {
    node.hidden = Boolean(card) || node.dataset.status !== (loading ? "loading" : status);
  }
  getById("amending").hidden = !amending;
  getById("lapsed").hidden = !card?.lapsed;
  if (card !== desk.card) {
    const draft = card && findDraft(card);
    desk.show(card, draft ?? (card?.answer && toDeskState(card.answer)));
    if (amending && draft) showNotice("These changes are not submitted yet.");
    [seconds, visibleSince] = [draft?.seconds ?? 0, null];
    measureVisibleSeconds();
  }
  if (!loading && !isPreviousRequested) for (const command of queuedCommands.splice(0)) if (card) run(...command);
}

function finish(action, body) {
  const { card } = desk;
  outbox.put(card.id, { action, body: { ...body, seconds: measureVisibleSeconds() }, state: desk.state });
  drafts.remove(card.id);
  leased = leased.filter(({ id }) => id !== card.id);
  amending = null;
  refused = false;
  getById("saved").textContent = "Saving…";
  showNotice();
  show();
  sync();
}

function run(command, item) {
  if (command === "previous" && !isPreviousRequested) {
    isPreviousRequested = true;
    return sync();
  }
  if (!desk.card || isPreviousRequested) {
    const isTaskLoading = isPreviousRequested || !document.querySelector("[data-status=loading]").hidden;
    if (isTaskLoading && !getById("trouble").textContent) queuedCommands.push([command, item]);
    return;
  }
  if (amending && (command === "escape" || command === "skip")) return cancelAmendment();
  if (command === "skip") return finish("skip", {});
  if (command !== "submit") return desk.run(command, item);
  const answer = desk.buildAnswer();
  if (answer) finish("answer", { answer, revision: desk.card.revision });
}

function receive(reply) {
  // A task that waited unseen may have gone to somebody else meanwhile. The one in view stays.
  const knownIds = new Set([...leased.map(({ id }) => id), ...outbox.listIds()]);
  leased = leased.filter((card) => card === desk.card || card.lapsed || reply.leased.includes(card.id));
  leased.push(...reply.cards.filter(({ id }) => !knownIds.has(id)));
  status = reply.status;
  getById("mine").textContent = reply.mine.toLocaleString("en");
  Object.assign(getById("progress"), { max: reply.total || 1, value: reply.finished });
  getById("progress").title = `${reply.finished.toLocaleString("en")} of ${reply.total.toLocaleString("en")} tasks done`;
  if (reply.notice) showToast(reply.notice, "warning");
}

const listKnownIds = () => [...leased.map(({ id }) => id), ...outbox.listIds()];

async function sendAnswer(id) {
  const entry = outbox.get(id);
  try {
    const reply = await post(`${url}${id}/${entry.action}/`, { ...entry.body, have: listKnownIds() });
    outbox.remove(id, entry);
    receive(reply);
  } catch (error) {
    if (!(error instanceof RequestRefusedError)) throw error;
    // It becomes a draft again, and comes back to the screen if the task still exists.
    drafts.put(id, entry.state);
    refused = true;
    outbox.remove(id, entry);
    amending = await post(`${url}${id}/`, {}).catch(() => null);
    status = "loading";
    show();
    if (amending) showNotice(`Not saved. ${error.message}`);
    else showToast(`Not saved. ${error.message}`, "error");
  }
}

async function sendDraft(id) {
  const draft = drafts.get(id);
  await post(`${url}${id}/draft/`, { draft: draft.discarded ? "" : JSON.stringify(draft) }).catch((error) => {
    if (!(error instanceof RequestRefusedError)) throw error;
    if (id !== desk.card?.id) return;
    refused = true;
    showNotice(`Not saved. ${error.message}`);
  });
  drafts.remove(id, draft);
}

async function showPrevious() {
  const { card } = await post(`${url}previous/`, { before: amending?.id ?? null });
  isPreviousRequested = false;
  amending = card ?? amending;
  showNotice(card ? "" : "There is no earlier task.");
}

/** One request at a time, so that a draft never arrives after the answer that replaces it. */
async function sync() {
  if (syncing) return;
  syncing = true;
  clearTimeout(timer);
  timer = null;
  try {
    let needsTasks = !leased.length;
    for (let draftsLeft = drafts.listIds(); ; show()) {
      const [answer] = outbox.listIds();
      if (answer) {
        await sendAnswer(answer);
        needsTasks = status === "loading";
      } else if (isPreviousRequested) await showPrevious();
      else if (draftsLeft.length) {
        // Before asking, so that a draft of a task that went to somebody else comes back with the reply.
        const id = draftsLeft.pop();
        if (drafts.get(id)) await sendDraft(id);
      } else if (needsTasks) {
        needsTasks = false;
        receive(await post(`${url}next/`, { have: listKnownIds() }));
      } else break;
    }
    getById("trouble").textContent = "";
    if (drafts.listIds().length) scheduleSync(DRAFT_MS);
    else getById("saved").textContent = refused ? "Not saved" : "Saved";
    if (!leased.length) scheduleSync(POLL_MS);
  } catch (error) {
    getById("trouble").textContent = error.message;
    getById("saved").textContent = "Not saved yet";
    [isPreviousRequested, queuedCommands] = [false, []];
    scheduleSync(RETRY_MS);
  } finally {
    syncing = false;
  }
}

function scheduleSync(milliseconds) {
  timer ??= setTimeout(() => {
    timer = null;
    sync();
  }, milliseconds);
}

listenForCommands(run);
document.addEventListener("visibilitychange", measureVisibleSeconds);
addEventListener("beforeunload", (event) => outbox.listIds().length && event.preventDefault());
sync();
