// Time-series charts, drawn by uPlot.

import { h, setChildren } from "./dom.js";
import { getColor, registerRedraw } from "./theme.js";

const HEIGHT = 190;
const FONT = "11px Inter, system-ui, sans-serif";
const BINARY_STEPS = Array.from({ length: 64 }, (_, power) => 2 ** power);
// For each tick interval in seconds: its label, and an extra one where the year or day changes.
const TIME_LABELS = [
  [86400 * 365, "{YYYY}"],
  [86400 * 28, "{MMM}", "\n{YYYY}"],
  [86400, "{D} {MMM}", "\n{YYYY}"],
  [60, "{HH}:{mm}", "\n{D} {MMM}", null, "\n{D} {MMM}"],
  [1, "{HH}:{mm}:{ss}", "\n{D} {MMM}", null, "\n{D} {MMM}"],
  [0.001, ":{ss}.{fff}"],
].map((row) => Object.assign(Array(9).fill(null), row, { 8: 1 }));

export class Chart {
  element = h("div.chart");
  #tooltip = h("div.tooltip", { hidden: true });
  #plot = null;
  #layoutKey = null;
  #spec = null;

  constructor() {
    registerRedraw(this.element, () => this.#redrawPlot());
  }

  /**
   * Draw `spec`. `times` are in seconds. `series` are `{ values, color, shape }`, with `shape`
   * "area", "limit" or "bars", and `annotations` are `{ time, color, hasLine }`. `selectedTime` is
   * set while a past position is selected. `format(value)` labels the y axis,
   * `renderTooltip(index)` returns the tooltip, and `onSelect(index)` handles a click.
   */
  setSpec(spec) {
    this.#spec = spec;
    this.#redrawPlot();
  }

  #redrawPlot() {
    const [spec, width] = [this.#spec, this.element.clientWidth];
    if (!spec || !width) {
      this.#plot?.destroy();
      this.#plot = this.#layoutKey = null;
      return;
    }
    const data = [spec.times, ...spec.series.map((series) => series.values)];
    const layoutKey = JSON.stringify([
      width,
      spec.isBinary,
      spec.series.map((series) => getColor(series.color)),
    ]);
    if (layoutKey === this.#layoutKey) return this.#plot.setData(data);
    this.#plot?.destroy();
    this.#layoutKey = layoutKey;
    this.#plot = new uPlot(this.#buildOptions(width), data, this.element);
    this.#plot.over.append(this.#tooltip);
    this.#plot.over.onclick = () =>
      this.#plot.cursor.idx != null && this.#spec.onSelect?.(this.#plot.cursor.idx);
  }

  #buildOptions(width) {
    const grid = { stroke: getColor("line"), width: 1 };
    const axis = { stroke: getColor("muted"), font: FONT, ticks: { show: false }, grid };
    const formatTicks = (_, ticks) => ticks.map((tick) => this.#spec.format(tick));
    const incrs = this.#spec.isBinary ? { incrs: BINARY_STEPS } : {};
    return {
      width,
      height: HEIGHT,
      padding: [12, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: {
        x: { range: (_, first, last) => this.#spec.range ?? [first, last] },
        y: { range: (_, min, max) => [0, max * 1.08 || 1] },
      },
      axes: [
        {
          ...axis,
          values: TIME_LABELS,
          grid: { show: false },
          size: 36,
          space: 80,
          ...this.#spec.axis,
        },
        { ...axis, values: formatTicks, size: 62, ...incrs },
      ],
      series: [{}, ...this.#spec.series.map(buildSeriesOptions)],
      hooks: {
        draw: [(plot) => this.#drawAnnotations(plot)],
        setCursor: [(plot) => this.#updateTooltip(plot)],
      },
    };
  }

  #drawAnnotations({ ctx, bbox, valToPos }) {
    const size = 4 * devicePixelRatio;
    ctx.save();
    for (const annotation of this.#spec.annotations ?? []) {
      const x = Math.round(valToPos(annotation.time, "x", true));
      if (x < bbox.left || x > bbox.left + bbox.width + 1) continue;
      ctx.fillStyle = getColor(annotation.color);
      ctx.beginPath();
      ctx.moveTo(x - size, bbox.top - 2 * size);
      ctx.lineTo(x + size, bbox.top - 2 * size);
      ctx.lineTo(x, bbox.top);
      ctx.fill();
      if (annotation.hasLine) ctx.fillRect(x - size / 8, bbox.top, size / 4, bbox.height);
    }
    if (this.#spec.selectedTime) {
      // Dim the part of the chart after the selected time.
      const right = bbox.left + bbox.width;
      const x = Math.min(right, Math.max(bbox.left, valToPos(this.#spec.selectedTime, "x", true)));
      ctx.fillStyle = `${getColor("surface")}a0`;
      ctx.fillRect(x, 0, right - x + size, bbox.top + bbox.height + 1);
      ctx.fillStyle = getColor("past");
      ctx.fillRect(x - size / 4, 0, size / 2, bbox.top + bbox.height);
    }
    ctx.restore();
  }

  #updateTooltip({ cursor, over }) {
    this.#tooltip.hidden = cursor.idx == null;
    if (this.#tooltip.hidden) return;
    setChildren(this.#tooltip, this.#spec.renderTooltip(cursor.idx));
    const isRight = cursor.left > over.clientWidth / 2;
    this.#tooltip.style.left = `${cursor.left + (isRight ? -12 - this.#tooltip.offsetWidth : 12)}px`;
  }
}

function buildSeriesOptions(series) {
  const stroke = getColor(series.color);
  const steps = uPlot.paths.stepped({ align: 1 });
  const shapes = {
    area: { paths: steps, width: 1.5, fill: `${stroke}30` },
    limit: { paths: steps, width: 1, dash: [4, 4] },
    bars: { paths: uPlot.paths.bars({ size: [0.7, 28] }), width: 0, fill: stroke },
  };
  return { stroke, points: { show: false }, ...shapes[series.shape] };
}
