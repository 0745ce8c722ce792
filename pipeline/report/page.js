const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const compare = (a, b) => {
    if (!heading.classList.contains("number")) return sign * naturally(a.textContent, b.textContent);
    const [x, y] = [Number(a.dataset.value), Number(b.dataset.value)];
    return isNaN(x) - isNaN(y) || sign * ((x > y) - (x < y)); // Blanks go last either way.
  };
  const column = heading.cellIndex;
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column])));
}

for (const heading of document.querySelectorAll("th")) heading.onclick = () => sortBy(heading);

document.getElementById("search").oninput = (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  const rows = [...document.getElementById("tensor-table").tBodies[0].rows];
  for (const row of rows) {
    const cells = [...row.querySelectorAll("td:not(.number)")];
    const text = cells.map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} shown`;
};
