// Asks for the study's state every two seconds, and replaces only what has changed.
const PAUSE_MS = 2000;
const shown = {};

function isNew(key, text) {
  const changed = shown[key] !== text;
  shown[key] = text;
  return changed;
}

function show({ title, parts, figures }) {
  // What is at the top of the window stays there, though the parts above it grow or shrink.
  const blocks = [...document.querySelectorAll("main > section")];
  const anchor = scrollY > 0 && blocks.find((each) => each.getBoundingClientRect().bottom > 0);
  const top = anchor && anchor.getBoundingClientRect().top;
  document.title = title;
  for (const [id, html] of Object.entries(parts)) {
    if (isNew(id, html)) document.getElementById(id).innerHTML = html;
  }
  for (const [id, figure] of Object.entries(figures)) {
    if (!isNew(id, JSON.stringify(figure))) continue;
    const chart = document.getElementById(id);
    chart.hidden = !figure.data.length;
    if (chart.hidden) continue;
    Plotly.react(chart, figure.data, figure.layout, { responsive: true, displayModeBar: false });
  }
  if (anchor && top < 0) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

async function update() {
  const notice = document.getElementById("offline");
  try {
    if (!document.hidden) {
      const response = await fetch("state.json");
      if (response.ok) show(await response.json());
      else notice.textContent = await response.text();
      notice.hidden = response.ok;
    }
  } catch {
    notice.textContent = "The dashboard does not answer, so this page is out of date.";
    notice.hidden = false;
  }
  setTimeout(update, PAUSE_MS);
}

// A chart takes the room of its neighbour until that has points too.
const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.data && !target.hidden) Plotly.Plots.resize(target);
});
document.querySelectorAll(".charts > div").forEach((chart) => resizing.observe(chart));
setTimeout(update, PAUSE_MS);
