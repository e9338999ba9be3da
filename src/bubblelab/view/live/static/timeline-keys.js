// The keys, and where each one moves the selection.

/** @import { Item, Model } from "./timeline-model.js" */

export const KEYS = [
  ["← →", "previous or next box or gap"],
  ["↑ ↓", "the rank above or below"],
  ["Home End", "the row's first or last"],
  ["P N", "back or on along the micro-batch's path"],
  ["Enter", "from a gap to its cause"],
  ["C", "critical path"],
  ["+ − 0", "zoom in, out, or to the whole step"],
  ["Shift ← →", "pan"],
  ["Space", "play or pause"],
  ["Esc", "clear, or else leave the picture"],
];

/** @type {Record<string, (model: Model, item: Item) => Item | null | undefined>} */
export const MOVES = {
  arrowleft: (model, item) => beside(rowOf(model, item), item, -1),
  arrowright: (model, item) => beside(rowOf(model, item), item, 1),
  arrowup: (model, item) => acrossRows(model, item, -1),
  arrowdown: (model, item) => acrossRows(model, item, 1),
  home: (model, item) => rowOf(model, item).at(0),
  end: (model, item) => rowOf(model, item).at(-1),
  p: (model, item) => beside(pathOf(model, item), item, -1),
  n: (model, item) => beside(pathOf(model, item), item, 1),
  enter: (_, item) => (item.type === "gap" ? item.cause : null),
};

/** Where the keys begin: the first thing in view from `time` on. @param {Model} model @param {number} time */
export function firstItem(model, time) {
  return model.panels.flatMap((panel) => panel.rows.flat()).find((item) => item.end >= time) ?? null;
}

/** @param {Model} model @param {Item} item */
function rowOf(model, item) {
  return model.panels[item.panel].rows[item.rank];
}

/** @param {Model} model @param {Item} item */
function pathOf(model, item) {
  return item.type === "box" ? (model.panels[item.panel].paths.get(item.microbatch) ?? []) : [];
}

/** @template T @param {T[]} list @param {T} member @param {number} step @returns {T | undefined} */
function beside(list, member, step) {
  return list[list.indexOf(member) + step];
}

/** What the next row, in this panel or another, does at the same time. @param {Model} model @param {Item} item @param {number} step */
function acrossRows(model, item, step) {
  const rows = model.panels.flatMap((panel) => panel.rows).filter((row) => row.length);
  const row = beside(rows, rowOf(model, item), step);
  const middle = (item.start + item.end) / 2;
  return row?.find((other) => other.end > middle) ?? row?.at(-1);
}
