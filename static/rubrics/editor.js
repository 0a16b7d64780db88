// Adds and removes the rows of the rubric editor, and shows an example value for each row's check.

const criteria = document.getElementById("criteria");
const addButton = document.getElementById("add-criterion");

function showExample(row) {
  row.querySelector("textarea").placeholder = row.querySelector("select").selectedOptions[0].dataset.example;
}

addButton.addEventListener("click", () => {
  criteria.append(document.getElementById("blank-criterion").content.cloneNode(true));
  showExample(criteria.lastElementChild);
  criteria.lastElementChild.querySelector("input").focus();
});

criteria.addEventListener("click", ({ target }) => {
  if (!target.closest("[data-remove-criterion]")) return;
  target.closest(".criterion").remove();
  addButton.focus();
});

criteria.addEventListener("change", ({ target }) => showExample(target.closest(".criterion")));
criteria.querySelectorAll(".criterion").forEach(showExample);
