
function choose(row) {
  table.reveal(row);
  const terms = figuresOf(row).flatMap(([title, text]) => [make("dt", "", title), make("dd", "", text)]);
  const status = make("p", "", make("span", "status", row.status));
  find("#detail").className = row.tone;
  find("#detail").replaceChildren(make("h3", "", row.name), status, make("dl", "", ...terms));
}

for (const row of inOrder) if (row.tone === "passes" && row.status !== "ok") row.tone = "lone";
find("#plain").remove();
find("main").hidden = false;
const table = new Table(choose);
choose(worstFirst[0]);
find("#filter").addEventListener("input", ({ target }) => table.filter(target.value));
