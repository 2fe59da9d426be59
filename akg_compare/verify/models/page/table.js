
// The table holds only the rows in view, so its cost does not grow with their number.
class Table {
  static ROW_HEIGHT = 28;
  static ROWS_DRAWN = 32;
  static WIDEST = 80;
  static NARROWEST_NAME = 20;

  constructor(choose) {
    this.scroller = find("#scroller");
    this.sorted = this.shown = worstFirst;
    this.kinds = data.columns.map(({ worst }) => (/lowest|highest/.test(worst) ? "number" : ""));
    this.kinds[columnOf.status] = "status";
    this.headers = data.columns.map((column, at) => this.header(column, at));
    find("#scroller thead tr").append(...this.headers);
    this.widths = this.headers.map((header) => parseFloat(header.style.width));
    find("#more input").addEventListener("change", () => this.fit());
    addEventListener("resize", () => this.fit());

    this.scroller.addEventListener("scroll", () => this.draw());
    find("#scroller tbody").addEventListener("click", ({ target }) => {
      const line = target.closest("tr");
      if (line) choose(this.shown[this.first + line.sectionRowIndex]);
    });
    this.scroller.addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step || !this.shown.length) return;
      event.preventDefault();
      choose(this.shown[clamp(this.shown.indexOf(this.chosen) + step, 0, this.shown.length - 1)]);
    });
    this.filter("");
    this.fit();
  }

  // No column is cut off: those that are empty, and then those with no room, are left out whole.
  fit() {
    const table = find("#scroller table");
    const isUsed = (at) => inOrder.some((row) => row.cells[at]);
    const used = [...this.headers.keys()].filter((at) => at < 2 || isUsed(at));
    const ranked = data.spare?.map((title) => columnOf[title]) ?? used.slice(2).reverse();
    const spare = ranked.filter((at) => used.includes(at));
    const widthOf = (columns) => columns.reduce((sum, at) => sum + this.widths[at], 0);
    const probe = styled(make("caption", ""), { position: "absolute", width: "100ch" });
    table.append(probe);
    // A notebook may load the page while it is hidden.
    const room = (100 * this.scroller.clientWidth) / probe.offsetWidth || Infinity;
    probe.remove();

    let kept = used;
    while (widthOf(kept) > room && spare.length > 1) {
      const dropped = spare.shift();
      kept = kept.filter((at) => at !== dropped);
    }
    const left = used.filter((at) => !kept.includes(at)).map((at) => data.columns[at].title);
    find("#more").hidden = !left.length;
    find("#more span").textContent = `also show ${left.join(", ")}`;
    const showsAll = left.length && find("#more input").checked;
    if (showsAll) kept = used;
    const others = widthOf(kept.slice(1));
    const name = showsAll ? this.widths[0] : clamp(room - others - 1, Table.NARROWEST_NAME, this.widths[0]);
    styled(this.headers[0], { width: `${name}ch` });
    styled(table, { width: `${name + others}ch` });
    this.headers.forEach((header, at) => (header.hidden = !kept.includes(at)));
    this.draw(true);
  }

  header({ title, worst }, at) {
    const longest = worstFirst.reduce((most, row) => Math.max(most, row.cells[at].length), 0);
    const width = clamp(longest, title.length + 2, Table.WIDEST) + 2.5;
    const header = make("th", this.kinds[at] === "number" ? "number" : "", make("button", "", title));
    header.addEventListener("click", () => {
      const current = header.getAttribute("aria-sort");
      const descending = current ? current === "ascending" : worst === "highest";
      for (const other of this.headers) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
      this.sort(Table.keyOf(worst, at), descending ? -1 : 1);
    });
    return styled(header, { width: `${width}ch` });
  }

  static keyOf(worst, at) {
    if (worst === "position") return (row) => row.position;
    if (worst === "status") return (row) => data.statuses.indexOf(row.status);
    if (worst !== "text") return (row) => numberIn(row.cells[at]);
    const texts = [...new Set(worstFirst.map((row) => row.cells[at]))].filter(Boolean);
    texts.sort(new Intl.Collator("en", { numeric: true }).compare);
    const ranks = new Map(texts.map((text, rank) => [text, rank]));
    return (row) => ranks.get(row.cells[at]) ?? NaN;
  }

  sort(keyOf, sign) {
    const keyed = worstFirst.map((row) => ({ key: keyOf(row), row }));
    // Empty cells go last in both directions.
    const emptyLast = (a, b) => Number.isNaN(a.key) - Number.isNaN(b.key);
    keyed.sort((a, b) => emptyLast(a, b) || sign * ((a.key > b.key) - (a.key < b.key)));
    this.sorted = keyed.map(({ row }) => row);
    this.list();
  }

  filter(text) {
    find("#filter").value = text;
    const wanted = text.toLowerCase();
    for (const row of worstFirst) row.matches = row.name.toLowerCase().includes(wanted);
    this.list();
  }

  list() {
    this.shown = this.sorted.filter((row) => row.matches);
    const [some, all] = [this.shown.length, worstFirst.length];
    find("#count").value = some < all ? `${grouped(some)} of ${grouped(all)}` : "";
    styled(find("#extent"), { height: `${(some + 1) * Table.ROW_HEIGHT}px` });
    this.scroller.scrollTop = 0;
    this.draw(true);
  }

  reveal(row) {
    this.chosen = row;
    if (!row.matches) this.filter("");
    const top = this.shown.indexOf(row) * Table.ROW_HEIGHT;
    const room = this.scroller.clientHeight - 2 * Table.ROW_HEIGHT;
    this.scroller.scrollTop = clamp(this.scroller.scrollTop, top - room, top);
    this.draw(true);
  }

  draw(hasChanged) {
    const inView = Math.floor(this.scroller.scrollTop / Table.ROW_HEIGHT);
    const first = clamp(inView - 8, 0, Math.max(this.shown.length - Table.ROWS_DRAWN, 0));
    if (first === this.first && !hasChanged) return;
    this.first = first;
    const lines = this.shown.slice(first, first + Table.ROWS_DRAWN).map((row) => {
      const cells = row.cells.map((text, at) => make("td", this.kinds[at], text));
      cells.forEach((cell, at) => (cell.hidden = this.headers[at].hidden));
      cells[0].title = row.name;
      const line = make("tr", row.tone, ...cells);
      line.setAttribute("aria-selected", row === this.chosen);
      return line;
    });
    styled(find("#extent"), { paddingTop: `${first * Table.ROW_HEIGHT}px` });
    find("#scroller tbody").replaceChildren(...lines);
  }
}
