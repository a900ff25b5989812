// A click on a heading sorts up, a second down, and a third restores the order. Blanks stay last.
const UNITS = { k: 1e3, M: 1e6, m: 60, h: 3600 };
const NUMBER = /^[<>]?([-+]?[\d,]*\.?\d+(?:e[-+]?\d+)?)(?:([kMmh])$)?/;

function valueOf(row, column) {
  const cell = [...row.cells].flatMap((each) => Array(each.colSpan).fill(each))[column];
  const text = cell.colSpan > 1 ? "" : cell.textContent.trim().replace("−", "-");
  const found = NUMBER.exec(text);
  return found ? Number(found[1].replaceAll(",", "")) * (UNITS[found[2]] ?? 1) : text;
}

function compare(a, b) {
  if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
  return typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true });
}

for (const table of document.querySelectorAll("table")) {
  const body = table.tBodies[0];
  const original = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const order = { null: "ascending", ascending: "descending" }[heading.ariaSort] ?? null;
    headings.forEach((other) => { other.ariaSort = other === heading ? order : null; });
    const sign = order === "ascending" ? 1 : -1;
    const rows = !order ? original : [...original].sort((one, other) => {
      const [a, b] = [valueOf(one, column), valueOf(other, column)];
      return (a === "") - (b === "") || sign * compare(a, b);
    });
    body.classList.toggle("sorted", order !== null);
    body.append(...rows);
  }));
}
