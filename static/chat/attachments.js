// Files for the next message. Each is uploaded and converted at once, and the message names it by id.
import { getCsrfToken, showToast } from "../base.js";
import { $, createElement } from "./controls.js";

const list = $("#attachments");
const input = $("#attachment-input");
const storageKey = () => `attachments ${$("#thread").dataset.owner} ${location.pathname}`;
let savedKey = storageKey();
let attachments = JSON.parse(sessionStorage.getItem(savedKey)) ?? []; // {id, name}; no id while it is being converted

export const isUploading = () => attachments.some(({ id }) => !id);
export const getAttachmentIds = () => attachments.map(({ id }) => id);
export const removeAttachments = (ids) => setAttachments(attachments.filter(({ id }) => !ids.includes(id)));

function setAttachments(next) {
  attachments = next;
  sessionStorage.removeItem(savedKey);
  savedKey = storageKey();
  sessionStorage.setItem(savedKey, JSON.stringify(attachments.filter(({ id }) => id)));
  list.replaceChildren(...attachments.map(renderAttachment));
}

function renderAttachment(attachment) {
  const item = createElement("li", { className: "attachment" });
  const remove = createElement("button", { type: "button", className: "link", textContent: "×", ariaLabel: `Remove ${attachment.name}` });
  remove.onclick = () => setAttachments(attachments.filter((other) => other !== attachment));
  item.append(createElement("span", { dir: "auto", textContent: attachment.id ? attachment.name : `Reading ${attachment.name}…` }), remove);
  return item;
}

async function upload(file) {
  const { maxBytes, maxCount, url } = input.dataset;
  if (file.size > maxBytes) throw new Error(`The file is larger than the limit of ${maxBytes / 2 ** 20} MB.`);
  if (attachments.length >= maxCount) throw new Error(`A message can have ${maxCount} attachments.`);
  const attachment = { name: file.name };
  setAttachments([...attachments, attachment]);
  const body = new FormData();
  body.append("file", file);
  try {
    const response = await fetch(url, { method: "POST", body, headers: { "X-CSRFToken": getCsrfToken() } });
    if (!response.ok) throw new Error(await response.text());
    attachment.id = (await response.json()).id;
  } finally {
    setAttachments(attachments.filter((other) => other !== attachment || other.id));
  }
}

function uploadAll(files) {
  for (const file of files) upload(file).catch((error) => showToast(`${file.name}: ${error.message}`, "error"));
}

$("#attach").addEventListener("click", () => input.click());
input.addEventListener("change", () => {
  uploadAll([...input.files]);
  input.value = "";
});
$("main").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
$("main").addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  uploadAll([...event.dataTransfer.files]);
});
setAttachments(attachments);
