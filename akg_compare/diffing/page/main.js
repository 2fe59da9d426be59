
function showDetail(row) {
  const problems = make("ul", "", ...problemsOf(row).map((text) => make("li", "", text)));
  const layout = { dtype: cellOf(row, "dtype"), shape: cellOf(row, "shape") };
  const details = detailsOf(row).length ? detailsOf(row) : Object.entries(layout);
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
  chart.draw(row);
  showDetail(row);
}

find("#plain").remove();
find("main").hidden = !inOrder.length;
const figures = data.pictures.map((picture) => new Figure(picture));
find("#pictures").append(...figures.map(({ element }) => element));
find("#worst").hidden = !figures.length;
const table = new Table(choose);
const chart = new Chart((row) => {
  choose(row);
  find("#scroller").scrollIntoView({ block: "nearest" });
});
if (inOrder.length) choose(worstFirst[0]);

find("#filter").addEventListener("input", ({ target }) => {
  table.filter(target.value);
  chart.draw();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const drawing of [chart, ...figures]) drawing.draw();
});
