// The chosen set and metric decide which views are shown. A chart is drawn when it comes in sight.
const choices = document.querySelector("nav form");

function showChosenView() {
  const chosen = new FormData(choices);
  for (const view of document.querySelectorAll("[data-metric]")) {
    view.hidden = view.dataset.set !== chosen.get("set") || view.dataset.metric !== chosen.get("metric");
  }
}

const inSight = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    inSight.unobserve(target);
    const { data, layout } = JSON.parse(target.previousElementSibling.textContent);
    Plotly.newPlot(target, data, layout, { responsive: true, displayModeBar: false });
  }
}, { rootMargin: "600px" });

document.querySelectorAll(".chart").forEach((chart) => inSight.observe(chart));
choices?.addEventListener("change", showChosenView);

// A click on a heading sorts up, a second down, and a third restores the order. Blanks stay last.
const UNITS = { k: 1e3, M: 1e6, m: 60, h: 3600 };
const NUMBER = /^[<>]?([-+]?[\d,]*\.?\d+(?:e[-+]?\d+)?)(?:([kMmh])(?!\w))?/;

function valueOf(row, column) {
  const text = row.cells[column].textContent.trim().replace("−", "-");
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
