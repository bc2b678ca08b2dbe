// The node heat map. It uses one canvas, so that thousands of cells draw within a frame.

import { h, setChildren } from "../dom.js";
import { formatPercent, getNodeStatus } from "../format.js";
import { getColor, registerRedraw } from "../theme.js";

const AREA_HEIGHT = 420;
const [MIN_CELL_SIZE, MIN_ROUNDED_SIZE, MIN_LABELED_SIZE, MAX_CELL_SIZE] = [7, 12, 64, 80];
const TITLE_HEIGHT = 24;
const SHADE_COUNT = 6;

/** Only an idle node gets the first shade, and only a full node the last. */
const getShadeIndex = (load) =>
  load >= 0.995 ? SHADE_COUNT - 1 : Math.ceil(load * (SHADE_COUNT - 2));

export class HeatMap {
  #canvas = h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Nodes. Arrow keys move, Enter opens.",
  });
  #tooltip = h("div.tooltip", { hidden: true, "aria-live": "polite" });
  #focusRing = h("div.focus-ring", { hidden: true });
  element = h("div.heatmap", this.#canvas, this.#focusRing, this.#tooltip);
  #groups = [];
  #cells = [];
  #cellSize = MIN_CELL_SIZE;
  #columnCount = 1;
  #selectedIndex = -1;
  #renderTooltip;

  /** `renderTooltip(node)` returns the selected node's tooltip; `onOpen(node)` handles a click. */
  constructor(renderTooltip, onOpen) {
    this.#renderTooltip = renderTooltip;
    const openSelected = () =>
      this.#cells[this.#selectedIndex] && onOpen(this.#cells[this.#selectedIndex].node);
    const selectAtPointer = (event) =>
      this.#selectCell(this.#findCellAt(event.offsetX, event.offsetY));
    Object.assign(this.#canvas, {
      onpointermove: selectAtPointer,
      onpointerdown: selectAtPointer,
      onpointerleave: (event) => event.pointerType === "mouse" && this.#selectCell(-1),
      onblur: () => this.#selectCell(-1),
      onfocus: () => this.#canvas.matches(":focus-visible") && this.#selectCell(0),
      onclick: openSelected,
      onkeydown: (event) => (event.key === "Enter" ? openSelected() : this.#moveSelection(event)),
    });
    registerRedraw(this.element, () => this.#redrawCanvas());
  }

  /** Draw `groups`, each `{ title, cells: [{ node, load }] }`. `load` is from 0 to 1, or null. */
  setGroups(groups) {
    this.#groups = groups;
    this.#redrawCanvas();
  }

  #redrawCanvas() {
    const width = this.element.clientWidth;
    if (!width) return;
    const count = this.#groups.reduce((total, group) => total + group.cells.length, 0);
    const idealSize = Math.floor(Math.sqrt((width * AREA_HEIGHT) / Math.max(1, count)));
    this.#columnCount = Math.max(
      1,
      Math.floor(width / Math.min(MAX_CELL_SIZE, Math.max(MIN_CELL_SIZE, idealSize))),
    );
    this.#cellSize = Math.min(MAX_CELL_SIZE, Math.floor(width / this.#columnCount));
    const { titles, height } = this.#computeLayout();
    const scale = devicePixelRatio;
    Object.assign(this.#canvas, { width: width * scale, height: height * scale });
    Object.assign(this.#canvas.style, { width: `${width}px`, height: `${height}px` });
    const context = this.#canvas.getContext("2d");
    context.scale(scale, scale);
    context.font = "600 12px Inter, system-ui, sans-serif";
    context.fillStyle = getColor("muted");
    for (const { text, y } of titles) context.fillText(text, 0, y + TITLE_HEIGHT - 8);
    this.#paintCells(context);
    this.#selectCell(this.#selectedIndex);
  }

  #computeLayout() {
    const titles = [];
    let top = 0;
    this.#cells = this.#groups.flatMap(({ title, cells }) => {
      if (title) {
        titles.push({ text: title, y: top });
        top += TITLE_HEIGHT;
      }
      const positionedCells = cells.map((cell, index) => ({
        ...cell,
        x: (index % this.#columnCount) * this.#cellSize,
        y: top + Math.floor(index / this.#columnCount) * this.#cellSize,
      }));
      top += Math.ceil(cells.length / this.#columnCount) * this.#cellSize;
      return positionedCells;
    });
    return { titles, height: top };
  }

  #paintCells(context) {
    const side = this.#cellSize - Math.ceil(this.#cellSize / 20);
    const shades = Array.from({ length: SHADE_COUNT }, (_, shade) => getColor(`heat-${shade}`));
    const [lost, draining, reserved, text, surface, page] = [
      "lost",
      "draining",
      "reserved",
      "text",
      "surface",
      "page",
    ].map(getColor);
    for (const { node, load, x, y } of this.#cells) {
      const shade = load === null ? page : shades[getShadeIndex(Math.min(1, load))];
      const status = getNodeStatus(node);
      const statusColor = { lost, draining, disconnected: lost, problem: lost }[status];
      context.fillStyle = statusColor ?? shade;
      if (side > MIN_ROUNDED_SIZE) {
        context.beginPath();
        context.roundRect(x, y, side, side, side / 12);
        context.fill();
      } else {
        context.fillRect(x, y, side, side);
      }
      if (side >= MIN_LABELED_SIZE) {
        context.fillStyle = statusColor || getShadeIndex(load) >= SHADE_COUNT / 2 ? surface : text;
        context.fillText(
          node.id.length > 13 ? `…${node.id.slice(-12)}` : node.id,
          x + 8,
          y + side - 26,
          side - 16,
        );
        const loadText = load === null ? "–" : formatPercent(load);
        context.fillText(statusColor ? status : loadText, x + 8, y + side - 10);
      }
      if (node.reservations) {
        const inset = Math.min(side / 2, 13);
        Object.assign(context, { fillStyle: reserved, strokeStyle: surface, lineWidth: 1.5 });
        context.beginPath();
        context.arc(x + side - inset, y + inset, Math.min(side / 2, 6), 0, 2 * Math.PI);
        context.fill();
        context.stroke();
      }
    }
  }

  #findCellAt(left, top) {
    const isWithin = (start, offset) => offset >= start && offset < start + this.#cellSize;
    return this.#cells.findIndex(({ x, y }) => isWithin(x, left) && isWithin(y, top));
  }

  #moveSelection(event) {
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -this.#columnCount,
      ArrowDown: this.#columnCount,
    };
    if (!(event.key in steps)) return;
    event.preventDefault();
    this.#selectCell(
      Math.min(this.#cells.length - 1, Math.max(0, this.#selectedIndex + steps[event.key])),
    );
    this.#focusRing.scrollIntoView({ block: "nearest" });
  }

  #selectCell(index) {
    const cell = this.#cells[index];
    this.#selectedIndex = cell ? index : -1;
    this.#tooltip.hidden = this.#focusRing.hidden = !cell;
    if (!cell) return;
    const [size, containerWidth] = [this.#cellSize, this.element.clientWidth];
    const toPixels = (value) => `${value}px`;
    Object.assign(this.#focusRing.style, {
      left: toPixels(cell.x),
      top: toPixels(cell.y),
      width: toPixels(size),
      height: toPixels(size),
    });
    setChildren(this.#tooltip, this.#renderTooltip(cell.node));
    const left = Math.max(0, Math.min(cell.x, containerWidth - this.#tooltip.offsetWidth));
    Object.assign(this.#tooltip.style, { left: toPixels(left), top: toPixels(cell.y + size + 6) });
  }
}
