
// SNR by tensor. What has no place on the axis has a lane above or below it.
class Chart {
  // Not measured, as a notebook may load the page while it is hidden.
  static HEIGHT = 230;
  static LANE = 20;
  static WIDEST_SLOT = 56;
  // One absurd ratio must not flatten the others.
  static DECIBELS = [-60, 340];
  static LOW_LANES = ["no signal", "NaN, inf, null", "no figures"];

  constructor(choose) {
    this.box = styled(find("#chart"), { height: `${Chart.HEIGHT}px` });
    this.points = inOrder.map((row) => ({ row, ...Chart.valueOf(row) }));
    this.placePoints();
    explainOnHover(this.box, (x, y) => Chart.describe(this.rowAt(x, y)));
    this.box.addEventListener("click", (event) => {
      const row = this.rowAt(...placeIn(this.box, event));
      if (row) choose(row);
    });
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  static valueOf(row) {
    const [noSignal, noNumber, noFigures] = Chart.LOW_LANES;
    const text = cellOf(row, "SNR dB");
    if (!text) return { lane: row.status === "same" ? "equal" : noFigures };
    // The ratio is that of the finite pairs, which may all be equal.
    if (cellOf(row, "NaN, null") !== "0" || cellOf(row, "inf") !== "0") return { lane: noNumber };
    if (text === "inf") return { lane: "equal" };
    return Number.isFinite(Number(text)) ? { snr: Number(text) } : { lane: noSignal };
  }

  static describe(row) {
    if (!row) return "";
    const snr = cellOf(row, "SNR dB");
    return [row.name, row.status + (snr && `, SNR ${snr} dB`), ...problemsOf(row)].join("\n");
  }

  placePoints() {
    const used = new Set(this.points.map(({ lane }) => lane));
    const lanes = Chart.LOW_LANES.filter((lane) => used.has(lane));
    const top = used.has("equal") ? Chart.LANE + 6 : 6;
    this.floor = Chart.HEIGHT - 6 - Chart.LANE * lanes.length;
    const heights = new Map(lanes.map((lane, at) => [lane, this.floor + Chart.LANE * (at + 1)]));
    if (used.has("equal")) heights.set("equal", 6);

    const ratios = this.points.filter(({ lane }) => !lane).map(({ snr }) => snr);
    const least = clamp(ratios.reduce((a, b) => Math.min(a, b), 0), ...Chart.DECIBELS);
    const most = clamp(ratios.reduce((a, b) => Math.max(a, b), 20), ...Chart.DECIBELS);
    const step = roundStep((most - least) / 7);
    const [low, high] = [Math.floor(least / step) * step, Math.ceil(most / step) * step];
    const yOf = (snr) => top + ((this.floor - top) * (high - clamp(snr, low, high))) / (high - low);
    for (const point of this.points) point.y = heights.get(point.lane) ?? yOf(point.snr);

    const tick = (kind, label, y) =>
      find("#marks").append(styled(make("div", kind, make("span", "", label)), { top: `${y}px` }));
    for (let snr = low; snr <= high; snr += step) tick("tick", `${snr} dB`, yOf(snr));
    for (const [lane, y] of heights) tick("tick lane", lane, y);
    if (data.divergence !== null) {
      const label = make("span", "", `first divergence: ${inOrder[data.divergence].name}`);
      this.marker = Object.assign(make("div", "", label), { id: "divergence" });
      find("#marks").append(this.marker);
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
    const [canvas, slot] = [find("#chart canvas"), this.slot];
    const { clientWidth: width, clientHeight: height } = this.box;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const thickness = Math.max(slot * 0.8, 3);
    const leftOf = (row) => clamp((row.position + 0.5) * slot - thickness / 2, 0, width - thickness);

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
