
// The heat maps and the histogram of one tensor. pictures.py says what the grades are.
class Figure {
  static CELLS_IN_A_LINE = 128;
  static MOST_BINS = 64;
  static FEWEST_BINS = 16;
  static NO_NUMBER = 2 * data.levels + 1;

  constructor(picture) {
    Object.assign(this, picture);
    const row = inOrder[picture.position];
    const facts = `${cellOf(row, "dtype")}, ${cellOf(row, "shape")}, SNR ${cellOf(row, "SNR dB")} dB`;
    // Under a gate, no single pair passes or fails: the error as a whole does.
    this.isRed = this.missesGate && !this.marksTolerance;
    const status = make("span", `status ${row.tone}`, row.status);
    this.caption = make("figcaption", "", make("h3", "", row.name), make("p", "", status, ` ${facts}`));
    const problems = problemsOf(row).join("; ");
    this.caption.append(make("p", "", problems || `Meets ${cellOf(row, "required")}`));
    this.element = make("figure", "");
    this.draw();
  }

  draw() {
    if (this.absent) {
      this.element.replaceChildren(this.caption, make("p", "absent", `No picture: ${this.absent}`));
      return;
    }
    const [whole, ...alone] = this.maps;
    const { colours, legend } = this.palette(whole.grades);
    this.element.replaceChildren(
      this.caption,
      make("h4", "", "Where the error is"),
      make("p", "folding", this.folding(whole)),
      this.heatMap(whole, colours),
      ...alone.map((map) => this.heatMap(map, colours, `axis ${map.across.axes[0]}`)),
      legend,
      ...this.histogram(),
    );
  }

  // Each ramp is stretched over the levels that occur.
  palette(grades) {
    const colours = { 0: colour("panel"), [Figure.NO_NUMBER]: colour("no-number") };
    const present = [...new Set(grades)];
    const keys = present.includes(0) ? [make("span", "key equal", "equal")] : [];
    for (const [kind, base] of [["within", 0], ["outside", data.levels]]) {
      const levels = present.map((grade) => grade - base).filter((n) => n > 0 && n <= data.levels);
      const stops = colour(this.isRed ? "gate-ramp" : `${kind}-ramp`).split(" ");
      const [low, high] = [Math.min(...levels, data.levels), Math.max(...levels, 1)];
      // What passes stays faint beside what fails.
      const reach = !base && present.some((grade) => grade > data.levels) ? 0.1 : 1;
      const shareOf = (level) => reach * clamp(1 - (high - level) / Math.max(high - low, 4), 0, 1);
      for (let n = 1; n <= data.levels; n++) colours[base + n] = Figure.blend(stops, shareOf(n));
      if (!levels.length) continue;
      const shades = [low, (low + high) / 2, high].map((n) => Figure.blend(stops, shareOf(n)));
      const ramp = styled(make("span", "ramp"), { background: `linear-gradient(90deg, ${shades})` });
      const name = this.marksTolerance ? `${kind} tolerance` : "worst error in a cell";
      const least = low > 1 ? this.bounds[low - 1] : `\u2264 ${this.bounds[1]}`;
      keys.push(make("span", "", `${name}: ${least} `, ramp, ` ${this.bounds[high]}`));
    }
    if (this.noNumber) keys.push(make("span", "key no-number", "NaN, inf or null"));
    return { colours, legend: make("p", "legend", ...keys) };
  }

  static blend(stops, share) {
    const place = share * (stops.length - 1);
    const at = Math.min(Math.floor(place), stops.length - 2);
    const channels = [1, 3, 5].map((start) => {
      const [from, to] = [at, at + 1].map((n) => parseInt(stops[n].slice(start, start + 2), 16));
      return Math.round(from + (to - from) * (place - at));
    });
    return `rgb(${channels})`;
  }

  folding({ down, across }) {
    const named = ({ axes }) => (axes.length > 1 ? `axes ${axes.join(", ")} flattened` : `axis ${axes}`);
    const [tall, wide] = [down, across].map(({ shift }) => grouped(2 ** shift));
    if (!across.axes.length) return "The tensor has one element.";
    if (down.axes.length) {
      const strips = this.maps.length > 1 ? " Below it, each axis alone." : "";
      return `Down: ${named(down)}. Across: ${named(across)}. A cell is ${tall} \u00d7 ${wide}.${strips}`;
    }
    const wrapped = across.cells > Figure.CELLS_IN_A_LINE ? ", in lines that read as text does" : "";
    return `Along ${named(across)}${wrapped}. A cell holds ${wide}.`;
  }

  lengthOf(side) {
    return side.axes.reduce((length, axis) => length * this.shape[axis], 1);
  }

  // The index, on a side's axes, of the element that is `flat` steps along it.
  indexOn(side, flat) {
    const index = [];
    for (const axis of [...side.axes].reverse()) {
      index.unshift(flat % this.shape[axis]);
      flat = Math.floor(flat / this.shape[axis]);
    }
    return index.length > 1 ? `(${index.join(", ")})` : `${index}`;
  }

  spanOf(side, cell) {
    const [size, length] = [2 ** side.shift, this.lengthOf(side)];
    return [cell * size, Math.min((cell + 1) * size, length) - 1].map((n) => this.indexOn(side, n));
  }

  cellWith(side, index) {
    const flat = side.axes.reduce((sum, axis) => sum * this.shape[axis] + index[axis], 0);
    return Math.floor(flat / 2 ** side.shift);
  }

  describe({ down, across, grades, failures }, cell) {
    if (cell >= grades.length) return "";
    const places = [[down, Math.floor(cell / across.cells)], [across, cell % across.cells]];
    const lines = places.filter(([side]) => side.axes.length).map(([side, at]) => {
      const span = [...new Set(this.spanOf(side, at))].join(" to ");
      return `${side.axes.length > 1 ? "axes" : "axis"} ${side.axes.join(", ")}: ${span}`;
    });
    const [grade, level] = [grades[cell], ((grades[cell] - 1) % data.levels) + 1];
    if (!grade) return [...lines, "equal"].join("\n");
    const error = `error ${this.bounds[level - 1]} to ${this.bounds[level]}`;
    lines.push(`worst: ${grade === Figure.NO_NUMBER ? "NaN, inf or null" : error}`);
    if (this.marksTolerance || failures[cell]) lines.push(`mismatches: ${grouped(failures[cell])}`);
    return lines.join("\n");
  }

  heatMap(map, colours, stripName) {
    const { down, across, grades } = map;
    const width = Math.min(across.cells, Figure.CELLS_IN_A_LINE);
    const height = Math.ceil(grades.length / width);
    const canvas = Object.assign(make("canvas", ""), { width, height });
    const pen = canvas.getContext("2d");
    grades.forEach((grade, cell) => {
      pen.fillStyle = colours[grade];
      pen.fillRect(cell % width, Math.floor(cell / width), 1, 1);
    });
    const pixels = stripName ? 14 : clamp(height * 12, 28, 256);
    const box = styled(make("div", "map", canvas), { height: `${pixels}px` });
    explainOnHover(box, (x, y) =>
      this.describe(map, Math.floor(y * height) * width + Math.floor(x * width)),
    );
    if (this.worst && !stripName) {
      const cell = this.cellWith(down, this.worst) * across.cells + this.cellWith(across, this.worst);
      const left = `${(100 * ((cell % width) + 0.5)) / width}%`;
      const top = `${(100 * (Math.floor(cell / width) + 0.5)) / height}%`;
      box.append(styled(make("div", "ring"), { left, top }));
    }

    const ends = (kind, texts) => make("div", `ends ${kind}`, ...texts.map((n) => make("span", "", n)));
    const [first, last] = [(side) => this.spanOf(side, 0)[0], (side, n) => this.spanOf(side, n - 1)[1]];
    let left = stripName ? [stripName] : [];
    if (down.axes.length) left = [first(down), last(down, height)];
    else if (height > 1) left = [first(across), this.spanOf(across, (height - 1) * width)[0]];
    const below = width < across.cells ? [] : [first(across), last(across, width)];
    return make("div", "plot", ends("down", left), box, ends("across", below));
  }

  histogram() {
    const title = make("h4", "", "How large it is");
    const others = [[this.equal, "equal"], [this.noNumber, "with a NaN, inf or null"]];
    const listed = others.filter(([count]) => count).map(([n, what]) => `${grouped(n)} ${what}`);
    const rest = listed.length ? `Not shown: ${listed.join(" and ")}.` : "";
    if (!this.sizes.length) return [title, make("p", "", `No finite pair differs. ${rest}`)];

    const [lowest, highest] = [this.sizes[0][0], this.sizes.at(-1)[0]];
    const octaves = Math.ceil((highest - lowest + 1) / Figure.MOST_BINS);
    const needed = Math.floor((highest - lowest) / octaves) + 1;
    const spare = Math.max(Math.ceil((Figure.FEWEST_BINS - needed) / 2), 0);
    const start = lowest - spare * octaves;
    const bins = Array.from({ length: needed + 2 * spare }, () => ({ all: 0, failing: 0 }));
    for (const [exponent, passing, failing] of this.sizes) {
      const bin = bins[Math.floor((exponent - start) / octaves)];
      bin.all += passing + failing;
      bin.failing += this.marksTolerance ? failing : 0;
    }

    // On a log scale, a lone outlier shows beside millions.
    const most = Math.max(...bins.map(({ all }) => all));
    const bar = (tone, count) =>
      styled(make("span", tone), { height: `${(100 * Math.log1p(count)) / Math.log1p(most)}%` });
    const bars = bins.map(({ all, failing }) =>
      make("div", "bin", bar(this.isRed ? "fails" : "passes", all), bar("fails", failing)),
    );
    const box = make("div", "histogram", ...bars);
    explainOnHover(box, (x) => {
      const at = Math.floor(x * bins.length);
      // float64's lowest exponent holds every subnormal number.
      const edges = [at, at + 1].map((n) => start + n * octaves).map((n) => (n > -1023 ? 2 ** n : 0));
      const { all, failing } = bins[at];
      const span = edges.map((edge) => edge.toPrecision(3)).join(" to ");
      const mismatches = this.marksTolerance ? `\nmismatches: ${grouped(failing)}` : "";
      return `error ${span}\npairs: ${grouped(all)}${mismatches}`;
    });

    const [from, span] = [start, bins.length * octaves].map((n) => n * Math.log10(2));
    const [powers, step] = [make("div", "powers"), roundStep(span / 8)];
    for (let power = Math.ceil(from / step) * step; power <= from + span; power += step) {
      const label = make("span", "", power ? `1e${power}` : "1");
      powers.append(styled(label, { left: `${(100 * (power - from)) / span}%` }));
    }
    const counts = make("div", "ends down", make("span", "", grouped(most)), make("span", "", "0"));
    const keys = [make("span", "key passes", "within"), make("span", "key fails", "outside tolerance")];
    const note = make("p", "", "Pairs by absolute error, log scales.", ...(this.marksTolerance ? keys : []));
    note.append(` ${rest}`);
    return [title, note, make("div", "plot", counts, box, powers)];
  }
}
