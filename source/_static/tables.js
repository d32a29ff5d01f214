// A table that is too wide for the screen is shown as a stack of rows, each cell beside its heading.
for (const table of document.querySelectorAll(".bd-article table.table")) {
  const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent);
  if (!headings.length) continue;
  for (const row of table.tBodies[0].rows) {
    [...row.cells].forEach((cell, column) => (cell.dataset.heading = headings[column] ?? ""));
  }
  let width;
  new ResizeObserver(() => {
    if (width === table.parentElement.clientWidth) return;
    width = table.parentElement.clientWidth;
    requestAnimationFrame(() => {
      table.classList.remove("stacked");
      table.classList.toggle("stacked", table.scrollWidth > width + 1);
    });
  }).observe(table.parentElement);
}
