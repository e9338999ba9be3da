// What is drawn over the picture in answer: a micro-batch's path, a wait's cause, the critical path, a moment.

import { xOf, yOf } from "./timeline-geometry.js";
import { heldAt } from "./timeline-model.js";
import { outline, paintBoxes, withinAxis } from "./timeline-paint.js";

/** @import { Box, Gap, Item } from "./timeline-model.js" */
/** @import { Scene } from "./timeline-paint.js" */
/** @typedef {{item: Item | null, critical: boolean, time: number | null}} Question */
/** @typedef {[x: number, y: number]} Point */

const ARROWHEAD = 7.5;

/** @param {Scene} scene @param {Question} question */
export function paintAnswer(scene, { item, critical, time }) {
  withinAxis(scene, () => {
    if (item || critical) veil(scene, scene.layout.left - 2);
    else if (time !== null) veil(scene, xOf(scene.layout, time));
    if (critical) paintCriticalPath(scene);
    // Beside the critical path, a second path would read as part of it.
    if (item?.type === "box" && !critical) paintMicrobatch(scene, item.microbatch);
    if (item?.type === "box") {
      paintBoxes(scene, [item]);
      outline(scene, item, scene.theme.ink, 2);
    }
    if (item?.type === "gap") paintWait(scene, item);
    for (const panel of scene.model.panels) {
      for (const at of panel.data.faults) outline(scene, panel.boxes[at], scene.theme.fault, 2.5);
    }
    if (time !== null) paintMoment(scene, time);
  });
  if (scene.model.block.playable) paintGauges(scene, time);
}

/** Fade all that lies to the right of `x`. @param {Scene} scene @param {number} x */
function veil({ pen, layout, theme }, x) {
  const left = Math.max(0, x);
  pen.fillStyle = theme.paper;
  pen.globalAlpha = 0.8;
  for (const { top, height } of layout.panels) pen.fillRect(left, top, Math.max(0, layout.width - left), height);
  pen.globalAlpha = 1;
}

/** Over the veil. A later chunk's box is pale already, and needs the edge to stand out. @param {Scene} scene @param {Box[]} boxes */
function light(scene, boxes) {
  paintBoxes(scene, boxes);
  for (const box of boxes) outline(scene, box, scene.theme.muted, 1);
}

/** In every panel, so that two schedules can be compared. @param {Scene} scene @param {number} microbatch */
function paintMicrobatch(scene, microbatch) {
  const { layout } = scene;
  for (const panel of scene.model.panels) {
    light(scene, panel.paths.get(microbatch) ?? []);
    for (const { from, to, arrival } of panel.messages) {
      if (from.microbatch !== microbatch) continue;
      const arrived = pointOf(scene, to, arrival);
      // Dotted while the message has arrived and its rank has other work.
      if (xOf(layout, to.start) - arrived[0] > 2) line(scene, [arrived, pointOf(scene, to, to.start)], [2, 3]);
      arrow(scene, pointOf(scene, from, from.end), arrived);
    }
  }
}

/** @param {Scene} scene @param {Gap} gap */
function paintWait(scene, gap) {
  const next = scene.model.panels[gap.panel].rows[gap.rank].find(
    (item) => item.type === "box" && item.start >= gap.end,
  );
  if (next?.type === "box") light(scene, [next]);
  if (gap.cause) light(scene, [gap.cause]);
  paintCause(scene, gap);
}

/** @param {Scene} scene @param {Gap} gap */
export function paintCause(scene, gap) {
  outline(scene, gap, scene.theme.ink, 1.5, [4, 3]);
  if (gap.cause) arrow(scene, pointOf(scene, gap.cause, gap.cause.end), pointOf(scene, gap, gap.end));
}

/** @param {Scene} scene */
function paintCriticalPath(scene) {
  for (const { critical } of scene.model.panels) {
    paintBoxes(scene, critical);
    // The line runs under each box, where it hides no number.
    const points = critical.flatMap((box) => {
      const drop = scene.layout.panels[box.panel].row / 2 - 1.5;
      return [pointOf(scene, box, box.start, drop), pointOf(scene, box, box.end, drop)];
    });
    line(scene, points);
  }
}

/** The cursor, and a dot for each message on its way. @param {Scene} scene @param {number} time */
function paintMoment(scene, time) {
  const { pen, layout, theme } = scene;
  const x = xOf(layout, time);
  pen.fillStyle = theme.ink;
  for (const { top, height } of layout.panels) pen.fillRect(x - 1, top - 2, 2, height + 4);
  for (const { from, to, arrival } of scene.model.panels.flatMap((panel) => panel.messages)) {
    if (time <= from.end || time >= arrival) continue;
    const share = (time - from.end) / (arrival - from.end);
    pen.beginPath();
    pen.arc(x, yOf(layout, from) + share * (yOf(layout, to) - yOf(layout, from)), 4, 0, 2 * Math.PI);
    pen.fill();
  }
}

/** Beside each row, the activations held at `time`, or at their peak. @param {Scene} scene @param {number | null} time */
function paintGauges({ pen, model, layout, theme }, time) {
  const left = layout.right + 10;
  const room = layout.width - left - 22;
  // A chunk's activation is 1/v of a whole rank's, so bars of one length are the same memory in every panel.
  const most = Math.max(1e-9, ...model.panels.map((panel) => Math.max(...panel.peaks) / panel.data.chunks));
  model.panels.forEach((panel, at) => {
    const { top, row } = layout.panels[at];
    const each = room / most / panel.data.chunks;
    const height = Math.min(10, row - 1);
    const heading = time === null ? "peak held" : "held now";
    pen.textAlign = "left";
    pen.fillStyle = theme.muted;
    pen.fillText(room < 30 ? heading.slice(0, 4) : heading, left, top - 9);
    panel.peaks.forEach((peak, rank) => {
      const held = time === null ? peak : heldAt(panel, rank, time);
      const y = yOf(layout, { panel: at, rank });
      pen.fillStyle = theme.faint;
      pen.fillRect(left, y - height / 2, peak * each, height);
      pen.fillStyle = theme.muted;
      pen.fillRect(left, y - height / 2, Math.max(0, held) * each, height);
      if (row >= 11) pen.fillText(String(held), left + peak * each + 4, y + 0.5);
      for (let count = 1; each >= 4 && count < peak; count++) {
        pen.clearRect(Math.round(left + count * each) - 1, y - height / 2, 1, height);
      }
    });
  });
}

/** @param {Scene} scene @param {Item} item @param {number} time @returns {Point} */
function pointOf({ layout }, item, time, drop = 0) {
  return [xOf(layout, time), yOf(layout, item) + drop];
}

/** @param {Scene} scene @param {Point[]} points @param {number[]} dashes */
function line({ pen, theme }, points, dashes = []) {
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.lineJoin = "round";
  // A rim of paper keeps the line clear of the boxes that it crosses, in either theme.
  pen.strokeStyle = theme.paper;
  pen.lineWidth = 3;
  pen.stroke();
  pen.strokeStyle = theme.ink;
  pen.lineWidth = 1.5;
  pen.setLineDash(dashes);
  pen.stroke();
  pen.setLineDash([]);
}

/** @param {Scene} scene @param {Point} from @param {Point} to */
export function arrow(scene, from, to) {
  const { pen, theme } = scene;
  const [x, y] = to;
  if (Math.hypot(x - from[0], y - from[1]) < ARROWHEAD) return;
  const angle = Math.atan2(y - from[1], x - from[0]);
  /** @type {(turn: number) => Point} */
  const behindTip = (turn) => [x - ARROWHEAD * Math.cos(angle + turn), y - ARROWHEAD * Math.sin(angle + turn)];
  line(scene, [from, behindTip(0)]);
  pen.beginPath();
  for (const corner of [to, behindTip(0.55), behindTip(-0.55)]) pen.lineTo(...corner);
  pen.closePath();
  pen.strokeStyle = theme.paper;
  pen.stroke();
  pen.fillStyle = theme.ink;
  pen.fill();
}
