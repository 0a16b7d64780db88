// Asks the server about the model's name before a corpus of perhaps hundreds of megabytes is uploaded.

const field = document.querySelector("[data-check]");
let accepted = null;

field?.addEventListener("input", () => field.setCustomValidity(""));

field?.form.addEventListener("submit", async (event) => {
  const name = field.value.trim();
  if (name === accepted) return;
  event.preventDefault();
  // If the question itself fails, the form is sent, and the server checks the name in any case.
  const { problem } = await fetch(`${field.dataset.check}?${new URLSearchParams({ name })}`)
    .then((response) => response.json())
    .catch(() => ({ problem: "" }));
  if (name !== field.value.trim()) return;
  field.setCustomValidity(problem);
  if (!field.reportValidity()) return;
  accepted = name;
  field.form.requestSubmit();
});
