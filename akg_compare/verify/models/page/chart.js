
// The axis of each gate's figure: a value's height, the label of a height, and the heights that are
// always shown and that are never passed, since one absurd value must not flatten the others.
// `exact` is the value that a log scale puts at infinity, and gets the last tick.
const AXES = {
  min_snr: {
    title: "Signal-to-noise ratio by tensor; lower is worse",
    height: (snr) => snr,
    label: (height) => `${height} dB`,
    words: (snr) => `${snr} dB`,
    shown: [0, 20],
    limits: [-60, 340],
  },
  min_cosine: {
    title: "Cosine by tensor; lower is worse",
    height: (cosine) => -Math.log10(Math.max(1 - cosine, 0)),
    label: (height) => (height < 0 ? "below 0" : (1 - 10 ** -height).toFixed(height)),
    exact: "1",
    shown: [0, 2],
    limits: [-1, 12],
  },
  max_ulp: {
    title: "Largest distance in ULP by tensor; higher is worse",
    height: (steps) => Math.log10(steps),
    label: (height) => (height < 4 ? grouped(10 ** height) : `1e${height}`),
    exact: "0",
    words: (steps) => grouped(Number(steps)),
    shown: [0, 1],
    limits: [0, 20],
  },
  max_mismatch_share: {
    title: "Share of the pairs outside the tolerance, by tensor; higher is worse",
    height: (share) => Math.log10(share),
    label: (height) => `${Number((10 ** (height + 2)).toPrecision(1))}%`,
    exact: "0",
    words: (share) => `${Number((100 * share).toPrecision(6))}%`,
    shown: [-2, 0],
    limits: [-12, 0],
  },
};

// One figure by tensor, and its gate. What has no place on the axis has a lane above or below it.
class Chart {
  // Not measured, as a notebook may load the page while it is hidden.
  static HEIGHT = 230;
  static LANE = 20;
  static WIDEST_SLOT = 56;
  static LOW_LANES = ["no signal", "NaN, inf, null", "no figures"];

  constructor(chart, choose) {
    Object.assign(this, chart, { axis: { words: String, ...AXES[chart.gate] } });
    this.isLeast = this.gate.startsWith("min_");
    const part = find("#overview-part").content.firstElementChild.cloneNode(true);
    find("#overview").append(part);
    find("h2", part).append(this.axis.title);
    find(".gate", part).hidden = !this.bounds;
    this.box = styled(find(".chart", part), { height: `${Chart.HEIGHT}px` });
    this.marks = find(".marks", part);
    this.points = inOrder.map((row) => ({ row, ...this.valueOf(row) }));
    this.placePoints();
    explainOnHover(this.box, (x, y) => this.describe(this.rowAt(x, y)));
    this.box.addEventListener("click", (event) => {
      const row = this.rowAt(...placeIn(this.box, event));
      if (row) choose(row);
    });
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  textOf(row) {
    return this.values?.[row.position] ?? cellOf(row, "SNR dB");
  }

  heightOf(text) {
    const height = this.axis.height(Number(numberIn(text)));
    return this.axis.exact && !Number.isFinite(height) ? height : clamp(height, ...this.axis.limits);
  }

  valueOf(row) {
    const [noSignal, noNumber, noFigures] = Chart.LOW_LANES;
    const text = this.textOf(row);
    const equal = this.isLeast ? { lane: "equal" } : { height: -Infinity };
    if (!text) return row.status === "same" ? equal : { lane: noFigures };
    // The figure is that of the finite pairs, which may all be equal.
    if (cellOf(row, "NaN, null") || cellOf(row, "inf")) return { lane: noNumber };
    if (cellOf(row, "SNR dB") === "inf") return equal;
    return Number.isFinite(Number(text)) ? { height: this.heightOf(text) } : { lane: noSignal };
  }

  describe(row) {
    if (!row) return "";
    const text = this.textOf(row);
    const figure = text && `, ${this.label} ${this.axis.words(text)}`;
    const required = cellOf(row, "required") && `required: ${cellOf(row, "required")}`;
    return [row.name, row.status + figure, required, ...problemsOf(row)].filter(Boolean).join("\n");
  }

  // Neighbours with one bound share a line.
  runsOfBounds() {
    const runs = [];
    (this.bounds ?? []).forEach((text, at) => {
      const last = runs.at(-1);
      if (last?.text === text && last.end === at) last.end++;
      else if (text) runs.push({ text, start: at, end: at + 1, height: this.heightOf(text) });
    });
    return runs;
  }

  placePoints() {
    const used = new Set(this.points.map(({ lane }) => lane));
    const lanes = Chart.LOW_LANES.filter((lane) => used.has(lane));
    const top = used.has("equal") ? Chart.LANE + 6 : 6;
    this.floor = Chart.HEIGHT - 6 - Chart.LANE * lanes.length;
    const heights = new Map(lanes.map((lane, at) => [lane, this.floor + Chart.LANE * (at + 1)]));
    if (used.has("equal")) heights.set("equal", 6);

    this.runs = this.runsOfBounds();
    const onAxis = [...this.points.filter(({ lane }) => !lane), ...this.runs].map(({ height }) => height);
    const finite = onAxis.filter(Number.isFinite);
    const least = finite.reduce((a, b) => Math.min(a, b), this.axis.shown[0]);
    const most = finite.reduce((a, b) => Math.max(a, b), this.axis.shown[1]);
    const step = roundStep((most - least) / 7);
    const [first, last] = [Math.floor(least / step) * step, Math.ceil(most / step) * step];
    const low = first - step * onAxis.includes(-Infinity);
    const high = last + step * onAxis.includes(Infinity);
    const yOf = (at) => top + ((this.floor - top) * (high - clamp(at, low, high))) / (high - low);
    for (const each of [...this.points, ...this.runs]) each.y = heights.get(each.lane) ?? yOf(each.height);

    const tick = (kind, label, y) =>
      this.marks.append(styled(make("div", kind, make("span", "", label)), { top: `${y}px` }));
    for (let at = low; at <= high; at += step) {
      tick("tick", at < first || at > last ? this.axis.exact : this.axis.label(at), yOf(at));
    }
    for (const [lane, y] of heights) tick("tick lane", lane, y);
    let margin = 0;
    for (const [text, y] of new Map(this.runs.map((run) => [run.text, run.y]))) {
      const words = `${this.isLeast ? "\u2265" : "\u2264"} ${this.axis.words(numberIn(text))}`;
      this.marks.append(styled(make("div", "bound", words), { top: `${y}px` }));
      margin = Math.max(margin, words.length + 1);
    }
    styled(this.box, { marginRight: `${margin}ch` });
    if (data.divergence !== null) {
      const label = make("span", "", `first divergence: ${inOrder[data.divergence].name}`);
      this.marks.append((this.marker = make("div", "divergence", label)));
    }
  }

  get slot() {
    return Math.min(this.box.clientWidth / this.points.length, Chart.WIDEST_SLOT);
  }

  // Thin bars would hide each other, so the pointer then finds the nearest mark.
  rowAt(across, down) {
    const [x, y, slot] = [across * this.box.clientWidth, down * this.box.clientHeight, this.slot];
    if (slot >= 4) return this.points[Math.floor(x / slot)]?.row;
    const distance = (point) => Math.hypot((point.row.position + 0.5) * slot - x, point.y - y);
    const near = this.points.slice(Math.max((x - 8) / slot, 0), (x + 8) / slot + 1);
    return near.reduce((a, b) => (distance(b) < distance(a) ? b : a)).row;
  }

  draw(chosen = this.chosen) {
    this.chosen = chosen;
    const [canvas, slot] = [find("canvas", this.box), this.slot];
    const { clientWidth: width, clientHeight: height } = this.box;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const thickness = Math.max(slot * 0.8, 3);
    const leftOf = (row) => clamp((row.position + 0.5) * slot - thickness / 2, 0, width - thickness);

    pen.fillStyle = colour("ink");
    for (const { start, end, y } of this.runs) {
      pen.fillRect(start * slot, Math.round(y) - 1, Math.max((end - start) * slot, 1), 2);
    }
    // Every tensor has a mark, and those that fail lie on top.
    for (const tone of ["passes", "lone", "fails"]) {
      pen.fillStyle = colour(tone);
      for (const { row, y } of this.points) {
        if (row.tone !== tone) continue;
        pen.globalAlpha = row.matches ? 0.3 : 0.05;
        if (slot >= 2 && y < this.floor) pen.fillRect(leftOf(row), y, thickness, this.floor - y);
        pen.globalAlpha = row.matches ? 1 : slot >= 2 ? 0.15 : 0.03;
        const half = y > this.floor ? 4 : 1.5;
        pen.fillRect(leftOf(row), y - half, thickness, 2 * half);
      }
    }
    if (chosen) {
      [pen.globalAlpha, pen.strokeStyle] = [1, colour("ink")];
      pen.strokeRect(leftOf(chosen) - 2, this.points[chosen.position].y - 5, thickness + 4, 10);
    }
    if (this.marker) {
      const x = (data.divergence + 0.5) * slot;
      styled(this.marker, { left: `${x}px` }).classList.toggle("late", x > width / 2);
    }
  }
}
