// Sorting, searching, choosing a tensor and copying a command.

const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

// Laying out a thousand rows takes half a second, so those far below wait until they are scrolled to.
const ROWS_AT_A_TIME = 100;

function layOut(body, count = ROWS_AT_A_TIME) {
  body.laidOut = count;
  for (const row of body.rows) row.classList.toggle("later", !row.hidden && count-- <= 0);
}

function fromTheTop(body) {
  layOut(body);
  body.closest(".scroll").scrollTop = 0;
}

// A phone shows no scroll bar, so say which columns are out of sight.
function nameTheRest(box) {
  const edge = box.getBoundingClientRect().right + 1;
  const rest = [...box.querySelectorAll("th")].filter((x) => x.getBoundingClientRect().right > edge);
  const sign = box.previousElementSibling;
  sign.hidden = box.scrollWidth <= box.clientWidth + 1;
  sign.textContent = rest.length ? `${rest.length} more column${rest[1] ? "s" : ""} →` : "← Earlier columns";
}

for (const box of document.querySelectorAll(".scroll")) {
  const body = box.querySelector("tbody");
  layOut(body);
  const watcher = new ResizeObserver(() => requestAnimationFrame(() => nameTheRest(box)));
  for (const part of [box, body]) watcher.observe(part);
  box.onscroll = () => {
    nameTheRest(box);
    if (box.scrollTop + 2 * box.clientHeight > box.scrollHeight) layOut(body, body.laidOut + ROWS_AT_A_TIME);
  };
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const numeric = heading.classList.contains("number");
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return [numeric ? Number(cell.dataset.value) : cell.textContent, row];
  });
  // Blanks go last either way.
  keyed.sort(([x], [y]) => (numeric ? isNaN(x) - isNaN(y) || sign * ((x > y) - (x < y)) : sign * naturally(x, y)));
  body.replaceChildren(...keyed.map(([, row]) => row));
  fromTheTop(body);
}

for (const heading of document.querySelectorAll("th")) heading.onclick = () => sortBy(heading);

const tensorRows = [...document.querySelectorAll("#tensor-table tbody tr")];

const search = document.getElementById("search");

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const row of tensorRows) {
    row.words ??= [...row.querySelectorAll("td:not(.number)")].map((x) => x.textContent.toLowerCase()).join(" ");
    row.hidden = !words.every((word) => row.words.includes(word));
  }
  fromTheTop(tensorRows[0].parentNode);
  const shown = tensorRows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${tensorRows.length} shown`;
}

// After Back, a browser would put the text into the box again without telling the page.
if (search) {
  search.value = history.state ?? "";
  if (search.value) filter();
  search.oninput = () => (filter(), history.replaceState(search.value, ""));
}

const chosen = document.getElementById("chosen");

function mark(row) {
  const { key } = row.dataset;
  const name = row.querySelector(".name")?.textContent;
  document.getElementById("chosen-name").textContent = `In depth: ${name ? `${name} (${key})` : key}`;
  for (const other of document.querySelectorAll("tr[aria-current]")) other.ariaCurrent = null;
  row.ariaCurrent = "true";
  document.getElementById("back").onclick = () => (row.offsetParent ? row.querySelector("button") : search).focus();
}

if (chosen) {
  mark(tensorRows[0]);
  document.addEventListener("click", async ({ target }) => {
    const row = target.closest("tr[data-key]");
    if (!row || (!target.closest("button") && !getSelection().isCollapsed)) return; // Text is being selected.
    mark(row);
    const place = chosen.querySelector("[data-charts]");
    place.dataset.charts = row.dataset.key;
    await show(place);
    chosen.focus({ preventScroll: true });
    chosen.scrollIntoView();
  });
  chosen.onkeydown = ({ key }) => key === "Escape" && document.getElementById("back").click();
}

for (const button of document.querySelectorAll(".copy")) {
  button.onclick = async () => {
    const code = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // A page on plain HTTP may not use the clipboard.
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
}
