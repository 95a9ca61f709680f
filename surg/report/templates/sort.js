// A click on a column's heading sorts by it, and a second click reverses. Empty cells go last.
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.closest("th");
    const body = heading.closest("table").tBodies[0];
    const way = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = way > 0 ? "ascending" : "descending";
    const keyed = [...body.rows].map((row) => {
      const cell = row.cells[heading.cellIndex];
      return [cell.dataset.key ?? cell.textContent, row];
    });
    keyed.sort(([a], [b]) => {
      if (!a || !b) return !a - !b;
      return way * (Number.isNaN(a - b) ? a.localeCompare(b) : a - b);
    });
    body.replaceChildren(...keyed.map(([, row]) => row));
  });
}
