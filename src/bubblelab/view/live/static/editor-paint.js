// What the editor draws over the timeline: names, what never runs and why, the par, and a box in the air.

import { arrow, paintAnswer, paintCause } from "./timeline-answers.js";
import { rectOf, ticks, xOf } from "./timeline-geometry.js";
import { outline } from "./timeline-paint.js";

/** @import { Drag } from "./editor-drag.js" */
/** @import { EditorBlock } from "./editor.js" */
/** @import { Box, Item } from "./timeline-model.js" */
/** @import { Scene } from "./timeline-paint.js" */

const LIFT = 8; // pixels that a dragged box rises out of its row
const NAME_REACH = 8; // pixels above and below the middle of a box
const LABEL_GAP = 6; // pixels kept clear between two labels on the axis

/** As a schedule's text has it: "0F3". @param {Box} box */
export function nameOf({ look, microbatch }) {
  return `${look.stage}${look.kind}${microbatch}`;
}

/** @param {EditorBlock} block @param {Box} box */
export function neverRuns({ stop }, box) {
  return stop !== null && box.start >= stop;
}

/** @param {Scene} scene @param {EditorBlock} block @param {{hovered: Item | null, selected: Item | null, drag: Drag | null}} state */
export function paintEditing(scene, block, { hovered, selected, drag }) {
  const { boxes } = scene.model.panels[0];
  for (const box of boxes) paintNamed(scene, box, neverRuns(block, box));
  paintAnswer(scene, { item: null, critical: false, time: null }); // the faults and the gauges
  const asked = hovered ?? selected;
  if (asked?.type === "gap") paintCause(scene, asked);
  if (block.stop !== null) paintStop(scene, block.stop);
  else if (block.par !== null) paintGoal(scene, block.par);
  if (hovered?.type === "box") outline(scene, hovered, scene.theme.ink, 1);
  if (selected?.type === "box") outline(scene, selected, scene.theme.ink, 2.5);
  const topRank = Math.min(...block.links.map(([first]) => boxes[first].rank));
  for (const [first, then] of block.links) paintLink(scene, boxes[first], boxes[then], topRank);
  if (drag) paintDrag(scene, drag);
}

/** A box with as much of its name as fits. @param {Scene} scene @param {Box} box @param {boolean} faded */
function paintNamed({ pen, layout, theme }, box, faded, offset = 0, lift = 0) {
  const { x, y, width, height } = rectOf(layout, box);
  const left = Math.round(x + offset);
  const shown = Math.max(1, Math.round(x + offset + width) - left - 1);
  pen.fillStyle = theme.paper;
  pen.fillRect(left, y - lift, shown + 1, height);
  pen.fillStyle = box.look.fill;
  pen.globalAlpha = faded ? 0.3 : 1;
  pen.fillRect(left, y - lift, shown, height);
  pen.globalAlpha = 1;
  const names = [nameOf(box), `${box.look.kind}${box.microbatch}`, String(box.microbatch)];
  const name = names.find((text) => pen.measureText(text).width + 2 <= shown);
  pen.fillStyle = faded ? theme.ink : box.look.ink;
  pen.textAlign = "center";
  if (name && height >= 10) pen.fillText(name, left + shown / 2, y - lift + height / 2 + 0.5);
}

/** Time stops here, so the axis does too. @param {Scene} scene @param {number} stop */
function paintStop(scene, stop) {
  const { pen, layout, theme } = scene;
  const x = xOf(layout, stop);
  hideTimes(scene, x - 10, layout.width);
  pen.fillStyle = theme.paper;
  pen.fillRect(x - 10, layout.bottom, layout.width, layout.height);
  pen.fillStyle = theme.muted;
  pen.textAlign = "left";
  pen.fillText("the faded actions never run", x, layout.bottom + 13);
}

/** A dashed line across the rows, named on the axis. @param {Scene} scene @param {number} time */
function paintGoal(scene, time) {
  const { pen, layout, theme } = scene;
  const x = Math.round(xOf(layout, time));
  pen.fillStyle = theme.ink;
  const rects = scene.model.panels[0].boxes.map((box) => rectOf(layout, box));
  const crossed = rects.filter((rect) => rect.x + 2 < x && x < rect.x + rect.width - 2);
  for (let y = layout.panels[0].top; y < layout.bottom + 4; y += 6) {
    const isOnName = crossed.some((rect) => Math.abs(rect.y + rect.height / 2 - y - 1.5) < NAME_REACH);
    if (!isOnName) pen.fillRect(x - 1, y, 1.5, 3);
  }
  const text = `goal: ${time}`;
  const reach = pen.measureText(text).width / 2 + LABEL_GAP;
  hideTimes(scene, x - reach, x + reach);
  pen.fillStyle = theme.ink;
  pen.textAlign = "center";
  pen.fillText(text, x, layout.bottom + 13);
}

/** Hide the whole of each time that reaches between two pixels: half of "16" reads as "6". @param {Scene} scene @param {number} left @param {number} right */
function hideTimes({ pen, layout, theme }, left, right) {
  pen.fillStyle = theme.paper;
  for (const time of ticks(layout)) {
    const x = Math.round(xOf(layout, time));
    const reach = Math.ceil(pen.measureText(String(time)).width / 2) + 1;
    if (x + reach > left && x - reach < right) pen.fillRect(x - reach, layout.bottom + 6, 2 * reach, 16);
  }
}

/** An arrow from a box to one that cannot start before it has ended. @param {Scene} scene @param {Box} first @param {Box} then @param {number} topRank */
function paintLink(scene, first, then, topRank) {
  const from = rectOf(scene.layout, first);
  const to = rectOf(scene.layout, then);
  // It runs near the edges of the boxes, clear of their names.
  const near = Math.min(5, from.height / 4);
  const level = first.rank === then.rank;
  const leavesLow = level ? first.rank > topRank : first.rank < then.rank;
  const arrivesLow = level ? leavesLow : !leavesLow;
  const fromY = from.y + (leavesLow ? from.height - near : near);
  const toY = to.y + (arrivesLow ? to.height - near : near);
  arrow(scene, [from.x + from.width / 2, fromY], [to.x + to.width / 2, toY]);
}

/** @param {Scene} scene @param {Drag} drag */
function paintDrag(scene, { box, offset, x }) {
  const { pen, layout, theme } = scene;
  const home = rectOf(layout, box);
  const { y, height } = home;
  paintNamed(scene, box, true);
  paintNamed(scene, box, false, offset, LIFT);
  pen.strokeStyle = theme.ink;
  pen.lineWidth = 1;
  pen.strokeRect(home.x + offset, y - LIFT, home.width - 1, height);
  pen.fillStyle = theme.ink;
  pen.fillRect(x - 2, y - 3, 3, height + 6);
}
