const filters = document.getElementById("filters");
filters?.addEventListener("input", () => {
  const query = filters.querySelector("[type=search]").value.toLowerCase();
  for (const article of document.querySelectorAll("article")) {
    article.hidden = !article.querySelector(".sentence").textContent.toLowerCase().includes(query);
  }
  for (const checkbox of filters.querySelectorAll("[type=checkbox]")) {
    for (const lane of document.querySelectorAll(`[data-model="${checkbox.value}"]`)) {
      lane.hidden = !checkbox.checked;
    }
  }
});
