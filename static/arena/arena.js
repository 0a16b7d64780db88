// The arena's pages: sending a message to two models, and following their answers.
import { showToast } from "../base.js";
import { followBottom, growWithText, createRequestKey, submitOnEnter } from "../replies/composer.js";
import { ReplySocket } from "../replies/socket.js";

const [form, turns, verdict, connection] = ["composer", "turns", "verdict", "connection"].map((id) => document.getElementById(id));
const scrollToBottom = turns && followBottom(document.getElementById("scroller"), turns);
if (form) initializeComposer();

function initializeComposer() {
  const socket = new ReplySocket("/arena/socket/");
  const { prompt } = form.elements;
  const [send, stop] = [form.querySelector("[data-send]"), form.querySelector("[data-stop]")];
  // What is typed outlasts a reload.
  const draftKey = `draft ${prompt.dataset.owner} ${location.pathname}`;
  prompt.value ||= sessionStorage.getItem(draftKey) ?? "";
  prompt.addEventListener("input", () => sessionStorage.setItem(draftKey, prompt.value));
  const resizeTextarea = growWithText(prompt);
  const listUnfinishedAnswers = () => [...document.querySelectorAll("[data-answer]")];
  const showError = (error) => showToast(error.message, "error");
  submitOnEnter(prompt);

  function buildRequestFields() {
    const { battle, match } = form.dataset;
    const models = new FormData(form).getAll("model");
    if (battle) return { battle: Number(battle), turns: turns.children.length };
    return match ? { match: Number(match) } : models.length ? { models } : {};
  }

  // Adds the turns that the page lacks. Those that it has are left alone, and with them the reader's selection.
  async function appendNewTurns() {
    const response = await fetch(`?after=${turns.children.length}`).catch(() => null);
    if (!response || response.status >= 500) return new Promise((resolve) => setTimeout(resolve, 2000)).then(appendNewTurns);
    if (!response.ok) throw new Error(await response.text());
    const template = Object.assign(document.createElement("template"), { innerHTML: await response.text() });
    const [added, next] = template.content.children;
    turns.append(...added.children);
    verdict.replaceChildren(...next.children);
    form.hidden = "ended" in next.dataset && !listUnfinishedAnswers().length;
  }

  async function followAnswers() {
    while (listUnfinishedAnswers().length) {
      [send.hidden, stop.hidden] = [true, false];
      await Promise.all(
        listUnfinishedAnswers().map(async (answer) => {
          await socket.follow(Number(answer.dataset.answer), answer);
          delete answer.dataset.answer;
          answer.removeAttribute("aria-busy");
        }),
      );
      await appendNewTurns();
    }
    [send.hidden, stop.hidden] = [false, true];
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (send.disabled || send.hidden) return;
    send.disabled = prompt.readOnly = true;
    try {
      const { url } = await socket.call("send", { key: createRequestKey(), prompt: prompt.value, ...buildRequestFields() });
      prompt.value = "";
      sessionStorage.removeItem(draftKey);
      if (!turns) return location.assign(url);
      resizeTextarea();
      await appendNewTurns();
      scrollToBottom();
      followAnswers().catch(showError);
    } catch (error) {
      showError(error);
    } finally {
      send.disabled = prompt.readOnly = false;
    }
  });

  stop.addEventListener("click", () => {
    for (const answer of listUnfinishedAnswers()) socket.stop(Number(answer.dataset.answer)).catch(showError);
  });
  socket.addEventListener("online", () => (connection.hidden = true));
  socket.addEventListener("offline", ({ detail }) => {
    connection.textContent = detail.signedOut ? "You are signed out. Sign in again in another tab." : "Reconnecting…";
    connection.hidden = false;
  });
  followAnswers().catch(showError);
}
