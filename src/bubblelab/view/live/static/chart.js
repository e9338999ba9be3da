// Small charts, side by side. Places across are percentages, so text keeps its size at any width.

import { html, legend, redrawn, svg } from "./dom.js";

/**
 * @typedef {[low: number, high: number, ticks: [number, string][], name: string]} Axis
 *
 * @typedef {object} Chart
 * @property {string} title
 * @property {Axis} across
 * @property {Axis} up
 * @property {[left: number, right: number, height: number, tone: number, sentence: string][]} bars
 * @property {[points: [number, number][], tone: number][]} lines
 * @property {[x: number, y: number, tone: number, sentence: string][]} dots
 * @property {[from: number, to: number, name: string][]} regions
 */

const HEIGHT = 78; // pixels
const MOST_SENTENCES = 32; // that a screen reader is given for one chart

/** @type {(axis: Axis, value: number) => number} */
const share = ([low, high], value) => (value - low) / (high - low);

/** @param {Chart} chart */
function draw({ title, across, up, bars, lines, dots, regions }) {
  /** @type {(value: number) => string} */
  const x = (value) => `${100 * share(across, value)}%`;
  /** @type {(value: number) => number} */
  const y = (value) => HEIGHT * (1 - share(up, value));

  const sentences = [...bars.map((bar) => bar[4]), ...dots.map((dot) => dot[3])];
  const described = [title, ...sentences.slice(0, MOST_SENTENCES)].join(". ");
  const plot = svg("svg", { height: HEIGHT, role: "img", "aria-label": described });

  for (const [value, text] of up[2]) {
    plot.append(svg("line", { class: "bl-chart-grid", x2: "100%", y1: y(value), y2: y(value) }));
    plot.append(svg("text", { x: -6, y: y(value) + 4, "text-anchor": "end" }, text));
  }
  plot.append(svg("text", { x: -6, y: HEIGHT + 16, "text-anchor": "end" }, across[3]));
  for (const [value, text] of across[2]) {
    plot.append(svg("text", { x: x(value), y: HEIGHT + 16, "text-anchor": "middle" }, text));
  }
  for (const [left, right, height, tone, sentence] of bars) {
    const width = x(across[0] + right - left);
    const box = { x: x(left), width, y: y(height), height: HEIGHT - y(height) };
    plot.append(svg("rect", { class: `bl-tone-${tone}`, ...box }, svg("title", {}, sentence)));
  }
  for (const [points, tone] of lines) {
    // A path takes no percentages, so it lies in a box that is stretched to fit.
    const path = points.map(([at, value]) => `${share(across, at)},${y(value)}`).join(" ");
    const stretched = svg("svg", { viewBox: `0 0 1 ${HEIGHT}`, preserveAspectRatio: "none" });
    stretched.append(svg("polyline", { class: `bl-tone-${tone}`, points: path }));
    plot.append(stretched);
  }
  for (const [at, value, tone, sentence] of dots) {
    // The second is smaller, so that equal results do not hide each other.
    const circle = { cx: x(at), cy: y(value), r: tone ? 3.5 : 5.5 };
    plot.append(svg("circle", { class: `bl-tone-${tone}`, ...circle }, svg("title", {}, sentence)));
  }
  regions.forEach(([from, to, name], place) => {
    if (place) plot.append(svg("line", { class: "bl-chart-divider", x1: x(from), x2: x(from), y2: HEIGHT }));
    plot.append(svg("text", { x: x((from + to) / 2), y: 10, "text-anchor": "middle" }, name));
  });
  return html("div", { class: "bl-chart" }, html("div", { class: "bl-chart-title" }, title), plot);
}

/** @param {{ charts: Chart[], legend: [number, string][] }} block */
function drawAll({ charts, legend: tones }) {
  const keys = tones.map(([tone, text]) => ({ text, colour: `var(--bl-tone-${tone})` }));
  return keys.length ? [...charts.map(draw), legend(keys)] : charts.map(draw);
}

export const chart = redrawn({ class: "bl-charts" }, drawAll);
