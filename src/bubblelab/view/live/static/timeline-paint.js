// The picture that stays while questions are asked: rank names, boxes and the time axis.

import { rectOf, ticks, xOf, yOf } from "./timeline-geometry.js";

/** @import { Layout } from "./timeline-geometry.js" */
/** @import { Box, Item, Model } from "./timeline-model.js" */
/** @typedef {Record<"ink" | "muted" | "rule" | "faint" | "paper" | "fault" | "font", string>} Theme */
/** All that it takes to draw. @typedef {{pen: CanvasRenderingContext2D, model: Model, layout: Layout, theme: Theme}} Scene */

const DIGIT_WIDTH = 6.4;

/** @param {Element} element @returns {Theme} */
export function themeOf(element) {
  const style = getComputedStyle(element);
  const colour = (/** @type {string} */ name) => style.getPropertyValue(`--bl-${name}`).trim();
  return {
    ink: colour("ink"),
    muted: colour("muted"),
    rule: colour("rule"),
    faint: colour("faint"),
    paper: colour("paper"),
    fault: colour("timeline-fault"),
    font: `11px ${style.fontFamily}`,
  };
}

/** Size and clear a canvas, to be drawn on in CSS pixels. @param {HTMLCanvasElement} canvas @param {Layout} layout @param {Theme} theme */
export function freshPen(canvas, layout, theme) {
  const density = window.devicePixelRatio;
  const width = Math.round(layout.width * density);
  const height = Math.round(layout.height * density);
  if (canvas.width !== width) canvas.width = width;
  if (canvas.height !== height) canvas.height = height;
  canvas.style.width = `${layout.width}px`;
  canvas.style.height = `${layout.height}px`;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.setTransform(density, 0, 0, density, 0, 0);
  pen.clearRect(0, 0, layout.width, layout.height);
  pen.font = theme.font;
  pen.textBaseline = "middle";
  return pen;
}

/** @param {Scene} scene */
export function paintTimeline(scene) {
  paintRankNames(scene);
  paintAxis(scene);
  withinAxis(scene, () => {
    for (const panel of scene.model.panels) paintBoxes(scene, panel.boxes);
    paintDashedLines(scene);
  });
}

/** @param {Scene} scene */
function paintDashedLines({ pen, model, layout, theme }) {
  pen.strokeStyle = theme.ink;
  pen.lineWidth = 2;
  pen.setLineDash([4, 3]);
  pen.beginPath();
  model.panels.forEach(({ data }, panel) => {
    if (data.dashed === undefined) return;
    const { top, height } = layout.panels[panel];
    const x = xOf(layout, data.dashed / data.unit);
    pen.moveTo(x, top - 3);
    pen.lineTo(x, top + height + 2);
  });
  pen.stroke();
  pen.setLineDash([]);
}

/** Draw without spilling into the margins. @param {Scene} scene @param {() => void} draw */
export function withinAxis({ pen, layout }, draw) {
  pen.save();
  pen.beginPath();
  pen.rect(layout.left - 2, 0, layout.right - layout.left + 4, layout.bottom + 1);
  pen.clip();
  draw();
  pen.restore();
}

/** @param {Scene} scene @param {Box[]} boxes */
export function paintBoxes({ pen, layout, theme }, boxes) {
  const visible = boxes.filter((box) => box.end >= layout.from && box.start <= layout.to);
  const density = window.devicePixelRatio;
  const snap = (/** @type {number} */ x) => Math.round(x * density) / density;
  // One rule for all, so that 9 is not numbered where 10 is bare.
  const room = DIGIT_WIDTH * String(visible.reduce((most, box) => Math.max(most, box.microbatch), 0)).length;
  pen.textAlign = "center";
  for (const box of visible.filter((each) => each.end > each.start)) {
    const { x, y, width, height } = rectOf(layout, box);
    const left = snap(Math.max(x, layout.left - 2));
    const right = snap(Math.min(x + width, layout.right + 2));
    // A seam parts neighbouring boxes, but would wash out thin ones.
    const shown = Math.max(1 / density, right - left - (width > 4 ? 1 : 0));
    pen.fillStyle = box.look.fill;
    pen.fillRect(left, y, shown, height);
    if (Math.min(width, right - left + 1) >= room + 1 && height >= 10) {
      pen.fillStyle = box.look.ink;
      pen.fillText(String(box.microbatch), left + shown / 2, y + height / 2 + 0.5);
    }
  }
  for (const box of visible.filter((each) => each.end === each.start)) {
    const { x, y, width, height } = rectOf(layout, box);
    pen.fillStyle = theme.paper;
    pen.fillRect(x - 1, y, width + 2, height);
    pen.fillStyle = box.look.fill;
    pen.fillRect(x, y - 1, width, height + 2);
  }
}

/** @param {Scene} scene @param {Item} item @param {string} colour @param {number} thickness @param {number[]} dashes */
export function outline({ pen, layout }, item, colour, thickness, dashes = []) {
  const { x, y, width, height } = rectOf(layout, item);
  const left = Math.max(x, -10);
  const right = Math.min(x + width, layout.width + 10);
  if (right < left) return;
  pen.strokeStyle = colour;
  pen.lineWidth = thickness;
  pen.setLineDash(dashes);
  pen.strokeRect(left, y, Math.max(1, right - left - 1), height);
  pen.setLineDash([]);
}

/** @param {Scene} scene */
function paintRankNames({ pen, model, layout, theme }) {
  pen.fillStyle = theme.muted;
  pen.textAlign = "right";
  model.panels.forEach(({ data }, panel) => {
    const every = Math.ceil(13 / layout.panels[panel].row);
    for (let rank = 0; rank < data.ranks; rank += every) {
      pen.fillText(`rank ${rank}`, layout.left - 6, yOf(layout, { panel, rank }), layout.left - 6);
    }
  });
}

/** @param {Scene} scene */
function paintAxis({ pen, model, layout, theme }) {
  const { left, right, bottom } = layout;
  const y = bottom + 13;
  pen.fillStyle = theme.rule;
  pen.fillRect(left, bottom, right - left, 1);
  const nameStart = layout.width - pen.measureText(model.block.axis).width;
  pen.textAlign = "center";
  for (const time of ticks(layout)) {
    const x = Math.round(xOf(layout, time));
    pen.fillStyle = theme.rule;
    pen.fillRect(x, bottom, 1, 5);
    pen.fillStyle = theme.muted;
    if (x + pen.measureText(String(time)).width / 2 + 8 < nameStart) pen.fillText(String(time), x, y);
  }
  pen.fillStyle = theme.muted;
  pen.textAlign = "right";
  pen.fillText(model.block.axis, layout.width - 2, y);
  // When zoomed, a bar along the axis shows which part of the step is in view.
  if (layout.to - layout.from < model.end) {
    const scale = (right - left) / model.end;
    pen.fillRect(left + layout.from * scale, bottom, Math.max(4, (layout.to - layout.from) * scale), 3);
  }
}
