// Where everything is, in CSS pixels, and what lies under a point.

/** @import { Item, Model } from "./timeline-model.js" */

/** The part of the step in view, as shares of the whole. @typedef {{from: number, to: number}} Zoom */
/** @typedef {{x: number, y: number, width: number, height: number}} Rect */

/**
 * @typedef {object} Layout
 * @property {number} width
 * @property {number} height
 * @property {number} left where the time axis begins
 * @property {number} right
 * @property {number} bottom the top of the time axis
 * @property {number} from the time at `left`
 * @property {number} to
 * @property {{top: number, row: number, height: number}[]} panels
 */

/** @type {Zoom} */
export const WHOLE = { from: 0, to: 1 };
export const TITLE_HEIGHT = 21;
const THINNEST = 2; // an action that takes no time is still drawn
const AXIS_HEIGHT = 22;
const NARROW = 480;
const CLOSEST = 1e-4;

/** @param {Model} model @param {number} width @param {Zoom} zoom @param {number} tallestRow @returns {Layout} */
export function layOut(model, width, zoom, tallestRow = model.panels.length > 1 ? 20 : 26) {
  const gauges = width < NARROW ? 44 : 84;
  let bottom = 0;
  const panels = model.panels.map(({ data }) => {
    const row = Math.min(tallestRow, rowHeight(data.ranks));
    const top = bottom + TITLE_HEIGHT;
    bottom = top + row * data.ranks + 2;
    return { top, row, height: row * data.ranks };
  });
  const left = 50;
  const right = Math.max(left + 1, width - (model.block.playable ? gauges : 10));
  const from = zoom.from * model.end;
  const to = zoom.to * model.end;
  return { width, height: bottom + AXIS_HEIGHT, left, right, bottom, from, to, panels };
}

/** Rows stay tall enough for their numbers up to 40 ranks. @param {number} ranks */
function rowHeight(ranks) {
  if (ranks > 40) return Math.max(2, Math.floor(600 / ranks));
  return Math.max(15, Math.floor(140 / ranks));
}

/** @param {Layout} layout @param {number} time */
export function xOf(layout, time) {
  return layout.left + ((time - layout.from) / (layout.to - layout.from)) * (layout.right - layout.left);
}

/** @param {Layout} layout @param {number} x */
function timeAt(layout, x) {
  return layout.from + ((x - layout.left) / (layout.right - layout.left)) * (layout.to - layout.from);
}

/** The middle of a rank's row. @param {Layout} layout @param {{panel: number, rank: number}} place */
export function yOf(layout, { panel, rank }) {
  const { top, row } = layout.panels[panel];
  return top + (rank + 0.5) * row;
}

/** @param {Layout} layout @param {Item} item @returns {Rect} */
export function rectOf(layout, item) {
  const { top, row } = layout.panels[item.panel];
  const margin = row >= 20 ? 2 : row >= 8 ? 1 : 0;
  const half = item.type === "box" ? item.half : null;
  const height = (row - 2 * margin) / (half === null ? 1 : 2);
  const y = top + item.rank * row + margin + (half ?? 0) * height;
  const x = xOf(layout, item.start);
  if (item.end === item.start) return { x: x - THINNEST / 2, y, width: THINNEST, height };
  return { x, y, width: xOf(layout, item.end) - x, height };
}

/** @param {Layout} layout @param {number} y @returns {{panel: number, rank: number} | null} */
function rowAt(layout, y) {
  const panel = layout.panels.findIndex(({ top, height }) => top <= y && y < top + height);
  if (panel < 0) return null;
  const { top, row } = layout.panels[panel];
  return { panel, rank: Math.floor((y - top) / row) };
}

/** The box or gap under a point. @param {Model} model @param {Layout} layout @param {number} x @param {number} y */
export function itemAt(model, layout, x, y) {
  const place = rowAt(layout, y);
  if (!place || x < layout.left - THINNEST || x > layout.right + THINNEST) return null;
  const row = model.panels[place.panel].rows[place.rank];
  const instant = row.find((item) => item.start === item.end && Math.abs(xOf(layout, item.start) - x) <= THINNEST);
  const time = timeAt(layout, x);
  const under = row.filter((item) => item.start <= time && time < item.end);
  const half = y < yOf(layout, place) ? 0 : 1;
  return instant ?? under.find((item) => item.type === "box" && item.half === half) ?? under.at(0) ?? null;
}

/** Magnify by `factor` about a point, given as a share of the view. @param {Zoom} zoom @param {number} factor @param {number} about */
export function magnified(zoom, factor, about) {
  const before = zoom.to - zoom.from;
  const length = Math.min(1, Math.max(CLOSEST, before / factor));
  return inside(zoom.from + about * (before - length), length);
}

/** Move right by a share of the view. @param {Zoom} zoom @param {number} share */
export function panned(zoom, share) {
  const length = zoom.to - zoom.from;
  return inside(zoom.from + share * length, length);
}

/** Move so that a stretch of the step, in shares of it, is in view. @param {Zoom} zoom @param {number} from @param {number} to */
export function showing(zoom, from, to) {
  if (zoom.from <= from && to <= zoom.to) return zoom;
  const length = zoom.to - zoom.from;
  return inside((from + to - length) / 2, length);
}

/** @param {number} from @param {number} length @returns {Zoom} */
function inside(from, length) {
  if (length > 0.999) return WHOLE;
  const start = Math.min(1 - length, Math.max(0, from));
  return { from: start, to: start + length };
}

/** Round times for the axis, at least 60 pixels apart. @param {Layout} layout */
export function ticks(layout) {
  const least = ((layout.to - layout.from) * 60) / (layout.right - layout.left);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((digit) => digit * power >= least) ?? 10);
  const times = [];
  for (let count = Math.ceil(layout.from / step); count * step <= layout.to; count++) {
    times.push(Number((count * step).toPrecision(10)));
  }
  return times;
}
