
function showDetail(row) {
  const problems = make("ul", "", ...problemsOf(row).map((text) => make("li", "", text)));
  // Details in full begin with "compared", and hold the figures themselves.
  const isInFull = detailsOf(row)[0]?.[0] === "compared";
  const cells = figuresOf(row).filter(([title]) => !isInFull || /required|mismatches|dtype/.test(title));
  const details = [...cells, ...detailsOf(row).filter(([label]) => label !== "tolerance")];
  const terms = details.flatMap(([label, ...lines]) => [
    make("dt", "", label),
    make("dd", "", lines.join("\n")),
  ]);
  const status = make("p", "", make("span", "status", row.status));
  if (row.position === data.divergence) status.append(", the first divergence");
  const figure = figures.find(({ position }) => position === row.position);
  if (figure) {
    const link = make("button", "", "see its picture");
    link.addEventListener("click", () => figure.element.scrollIntoView({ block: "nearest" }));
    status.append(" \u00b7 ", link);
  }
  find("#detail").className = row.tone;
  find("#detail").replaceChildren(make("h3", "", row.name), status, problems, make("dl", "", ...terms));
}

function choose(row) {
  table.reveal(row);
  for (const chart of charts) chart.draw(row);
  showDetail(row);
}

find("#plain").remove();
find("main").hidden = !inOrder.length;
const figures = data.pictures.map((picture) => new Figure(picture));
find("#pictures").append(...figures.map(({ element }) => element));
find("#worst").hidden = !figures.length;
const table = new Table(choose);
const goTo = (row) => {
  choose(row);
  find("#scroller").scrollIntoView({ block: "nearest" });
};
const charts = data.charts.map((chart) => new Chart(chart, goTo));
if (inOrder.length) choose(worstFirst[0]);

find("#filter").addEventListener("input", ({ target }) => {
  table.filter(target.value);
  for (const chart of charts) chart.draw();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const drawing of [...charts, ...figures]) drawing.draw();
});
