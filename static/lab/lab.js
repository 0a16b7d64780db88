// Taking a suggestion into the text, and keeping the chosen model from tab to tab.

const form = document.getElementById("question");

document.addEventListener("click", ({ target }) => {
  const suggestion = target.closest("[data-take]")?.dataset;
  if (!suggestion) return;
  const textarea = form.elements.text;
  // The server counts code points, and JavaScript's strings do not.
  const characters = [...textarea.value];
  const length = [...suggestion.insteadOf].length;
  const offset = Number(suggestion.at ?? characters.length - length);
  if (characters.slice(offset, offset + length).join("") !== suggestion.insteadOf) return; // The text has moved on.
  const before = characters.slice(0, offset).join("");
  const after = characters.slice(offset + length).join("");
  textarea.value = (/^[.,;:!?)”]/.test(suggestion.take) ? before.trimEnd() : before) + suggestion.take + after;
  textarea.focus();
  form.requestSubmit();
});

form?.elements.model?.addEventListener("change", ({ target }) => {
  const search = `?${new URLSearchParams({ model: target.value })}`;
  history.replaceState(null, "", search);
  for (const tab of document.querySelectorAll(".tabs a")) tab.search = search;
});
