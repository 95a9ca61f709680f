// A click on a column's heading sorts by it, and a second click reverses the order.
// Empty cells go last.
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.closest("th");
    const body = heading.closest("table").tBodies[0];
    const direction = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = direction > 0 ? "ascending" : "descending";
    const keyedRows = [...body.rows].map((row) => {
      const cell = row.cells[heading.cellIndex];
      return [cell.dataset.key ?? cell.textContent, row];
    });
    keyedRows.sort(([a], [b]) => {
      if (!a || !b) return !a - !b;
      return direction * (Number.isNaN(a - b) ? a.localeCompare(b) : a - b);
    });
    body.replaceChildren(...keyedRows.map(([, row]) => row));
  });
}
