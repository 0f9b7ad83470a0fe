const items = [...document.querySelectorAll("#list > li")];
const [label, kind, more, shown] = ["label", "kind", "more", "shown"].map((id) =>
  document.getElementById(id),
);
const PAGE = 12;
let limit = PAGE;

function offer(select, values) {
  for (const value of [...new Set(values)].filter(Boolean).sort()) {
    select.add(new Option(value, value));
  }
  select.addEventListener("change", () => show(PAGE));
}

function show(most) {
  limit = most;
  let matches = 0;
  for (const item of items) {
    const data = item.dataset;
    const fits =
      ["", data.gold, data.predicted].includes(label.value) && ["", data.kind].includes(kind.value);
    item.hidden = !fits || ++matches > limit;
  }
  shown.textContent = `${Math.min(matches, limit)} of ${matches}`;
  more.hidden = matches <= limit;
}

if (items.length) {
  offer(label, items.flatMap((item) => [item.dataset.gold, item.dataset.predicted]));
  offer(kind, items.map((item) => item.dataset.kind));
  more.addEventListener("click", () => show(limit + 4 * PAGE));
  show(PAGE);
}
