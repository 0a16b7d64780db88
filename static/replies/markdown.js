// Rendered Markdown: the Copy buttons, and the patches of webapp/replies/markdown/incremental.py.
import { copyText } from "../base.js";

const TEXT_CONTAINERS = "p, h1, h2, h3, h4, h5, h6, ul, ol, li, blockquote, details, div, pre, pre > code, .line, table, tbody, tr, td";

export function applyPatches(root, patches) {
  for (const patch of patches) {
    if (typeof patch === "string") {
      addText(root, patch);
      continue;
    }
    const [path, start, html] = patch;
    const parent = path.reduce((element, index) => element.children[index], root);
    const template = document.createElement("template");
    template.innerHTML = html;
    morphChildren(parent, start ? parent.children[start - 1].nextSibling : parent.firstChild, template.content.firstChild);
  }
}

function addText(root, text) {
  let element = root;
  while (element.lastChild?.matches?.(TEXT_CONTAINERS)) element = element.lastChild;
  if (element.lastChild instanceof Text) element.lastChild.appendData(text);
  else element.append(text);
}

// Nodes that are already right stay where they are, and with them the reader's selection.
function morphChildren(parent, target, source) {
  while (source) {
    const next = source.nextSibling;
    if (target instanceof Text && source instanceof Text) {
      if (source.data.startsWith(target.data)) target.appendData(source.data.slice(target.length));
      else target.data = source.data;
      target = target.nextSibling;
    } else if (target && isSameElement(target, source)) {
      if (!target.isEqualNode(source)) morphChildren(target, target.firstChild, source.firstChild);
      target = target.nextSibling;
    } else {
      const replaced = target;
      target = target?.nextSibling;
      if (replaced) replaced.replaceWith(source);
      else parent.append(source);
    }
    source = next;
  }
  while (target) {
    const next = target.nextSibling;
    target.remove();
    target = next;
  }
}

function isSameElement(target, source) {
  if (target.nodeName !== source.nodeName) return false;
  return target.nodeName === "DETAILS" || target.cloneNode().isEqualNode(source.cloneNode());
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-copy-code]");
  if (button) copyText(button.closest(".code").querySelector("code").textContent.replace(/\n$/, ""));
});
