// The answers in words. Python writes what depends on the schedule; this fills in numbers and times.

import { heldAt } from "./timeline-model.js";

/** @import { Question } from "./timeline-answers.js" */
/** @import { Item, Model, Panel } from "./timeline-model.js" */

const LONGEST_LIST = 4;

/** One line, or one for each panel. @param {Model} model @param {Question} question @returns {string[]} */
export function answer(model, { item, critical, time }) {
  const named = (/** @type {Panel} */ panel, /** @type {string} */ text) => prefix(model, panel) + text;
  if (item) return [describe(model.panels[item.panel], item)];
  if (time !== null) return model.panels.map((panel) => named(panel, progress(panel, time)));
  if (critical) return model.panels.map((panel) => named(panel, panel.data.critical.says));
  return [];
}

/** What tells a panel from the others, if there are any. @param {Model} model @param {Panel} panel */
export function prefix(model, { data }) {
  if (model.panels.length === 1) return "";
  const twins = model.panels.filter((other) => other.data.title === data.title).length > 1;
  return twins ? `${data.title}, ${data.note}: ` : `${data.title}: `;
}

/** @param {Panel} panel @param {Item} item */
function describe(panel, item) {
  const span = `from ${clock(panel, item.start)} to ${clock(panel, item.end)}`;
  if (item.type === "gap") return `${item.says} Idle ${span}.`;
  const what = item.look.says.replaceAll("{m}", String(item.microbatch));
  const when = item.end > item.start ? span : `at ${clock(panel, item.start)}, in no time`;
  const after = panel.data.held[item.rank].at(item.position);
  const held = after ? ` Activations held after it: ${after[1]}.` : "";
  const critical = panel.critical.includes(item) ? " It is on the critical path." : "";
  return `${what}, ${when}.${held}${item.fault ? " It is at fault." : critical}`;
}

/** Where the micro-batches are at a time on the axis. @param {Panel} panel @param {number} time */
function progress(panel, time) {
  if (time >= panel.end) return `The step ended at ${clock(panel, panel.end)}.`;
  /** @type {Record<string, number[]>} */
  const groups = { finished: [], "under way": [], "still to begin": [] };
  for (const [microbatch, path] of panel.paths) {
    if (path.every((box) => box.end <= time)) groups.finished.push(microbatch);
    else groups[path[0].start <= time ? "under way" : "still to begin"].push(microbatch);
  }
  const clauses = Object.entries(groups)
    .filter(([, numbers]) => numbers.length)
    .map(([state, numbers]) => `${subject(numbers)} ${state}`);
  return `At ${panel.data.seconds ? "" : "time "}${clock(panel, time)}, ${clauses.join("; ")}.`;
}

/** "micro-batch 0 is" or "micro-batches 1 to 3 and 6 are": a number follows its noun, so it is no count. @param {number[]} numbers */
function subject(numbers) {
  if (numbers.length === 1) return `micro-batch ${numbers[0]} is`;
  /** @type {number[][]} */
  const runs = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    const run = runs.at(-1);
    if (run?.at(-1) === number - 1) run.push(number);
    else runs.push([number]);
  }
  const parts = runs.flatMap((run) => (run.length > 2 ? [`${run[0]} to ${run.at(-1)}`] : run.map(String)));
  if (parts.length > LONGEST_LIST) parts.splice(LONGEST_LIST, Infinity, "others");
  const last = parts.pop();
  return `micro-batches ${parts.length ? `${parts.join(", ")} and ` : ""}${last} are`;
}

/** The gauges in words, for a reader who cannot see them. @param {Model} model @param {number} time */
export function heldInWords(model, time) {
  const ofPanel = (/** @type {Panel} */ panel) =>
    panel.rows.map((_, rank) => `rank ${rank} holds ${heldAt(panel, rank, time)}`).join(", ");
  return `Activations: ${model.panels.map(ofPanel).join("; ")}.`;
}

/** A time on the axis, in the panel's own unit. @param {Panel} panel @param {number} time */
function clock({ data, end }, time) {
  const round = (/** @type {number} */ value) => Number(value.toPrecision(value < 1000 ? 4 : 6));
  if (!data.seconds) return String(round(time * data.unit));
  return end * data.unit < 1 ? `${round(1000 * time * data.unit)} ms` : `${round(time * data.unit)} s`;
}
