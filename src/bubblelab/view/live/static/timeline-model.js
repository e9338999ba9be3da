// What description.py and pages/timeline.py send, and the same indexed so that a question is answered without a search.

/**
 * What the boxes of one stage and kind share. `says` has "{m}" where the micro-batch's number goes.
 * @typedef {{rank: number, stage: number, kind: string, fill: string, ink: string, says: string}} Look
 */

/**
 * One trace. Its times are its own; divided by `unit`, they are the axis's. A box is named by its index.
 * @typedef {object} PanelData
 * @property {string} title
 * @property {string} note
 * @property {number} ranks
 * @property {number} chunks
 * @property {number} unit
 * @property {boolean} seconds
 * @property {Look[]} looks
 * @property {[look: number, microbatch: number, start: number, end: number][]} boxes
 * @property {[rank: number, start: number, end: number, says: string, cause: number | null][]} gaps
 * @property {[from: number, to: number, arrival: number][]} messages
 * @property {{boxes: number[], says: string}} critical
 * @property {[time: number, level: number][][]} held empty for each rank of a server
 * @property {number} [dashed] a time to mark with a dashed line
 * @property {number[]} faults
 * @property {[box: number, half: number][]} halves
 */

/**
 * @typedef {object} TimelineBlock
 * @property {string} id
 * @property {boolean} playable
 * @property {string} axis
 * @property {number} until where the axis ends
 * @property {string} remark
 * @property {{text: string, colour: string}[]} legend
 * @property {PanelData[]} panels
 */

/**
 * An action, with times on the axis. `position` is its place among its rank's actions.
 * Two actions that overlap share their row: `half` is 0 for the upper and 1 for the lower.
 * @typedef {{type: "box", panel: number, rank: number, start: number, end: number, position: number,
 *   look: Look, microbatch: number, half: number | null, fault: boolean}} Box
 */
/** @typedef {{type: "gap", panel: number, rank: number, start: number, end: number, says: string, cause: Box | null}} Gap */
/** @typedef {Box | Gap} Item */
/** @typedef {{from: Box, to: Box, arrival: number}} Message */

/**
 * @typedef {object} Panel
 * @property {PanelData} data
 * @property {Box[]} boxes
 * @property {Item[][]} rows each rank's boxes and gaps, from left to right
 * @property {Map<number, Box[]>} paths each micro-batch's boxes, from first to last
 * @property {Message[]} messages
 * @property {Box[]} critical
 * @property {number[]} peaks
 * @property {number} end
 */

/** @typedef {{block: TimelineBlock, panels: Panel[], end: number}} Model */

/** @param {TimelineBlock} block @returns {Model} */
export function index(block) {
  return { block, panels: block.panels.map(indexPanel), end: block.until || 1 };
}

/** @param {PanelData} data @param {number} panel @returns {Panel} */
function indexPanel(data, panel) {
  const boxes = indexBoxes(data, panel);
  /** @type {Item[][]} */
  const rows = Array.from({ length: data.ranks }, () => []);
  /** @type {Map<number, Box[]>} */
  const paths = new Map();
  for (const box of [...boxes].sort(byTime)) {
    rows[box.rank].push(box);
    const path = paths.get(box.microbatch) ?? [];
    path.push(box);
    paths.set(box.microbatch, path);
  }
  for (const [rank, start, end, says, cause] of data.gaps) {
    const times = { start: start / data.unit, end: end / data.unit };
    rows[rank].push({ type: "gap", panel, rank, ...times, says, cause: cause === null ? null : boxes[cause] });
  }
  rows.forEach((row) => row.sort(byTime));
  return {
    data,
    boxes,
    rows,
    paths,
    messages: data.messages.map(([from, to, at]) => ({ from: boxes[from], to: boxes[to], arrival: at / data.unit })),
    critical: data.critical.boxes.map((at) => boxes[at]),
    peaks: data.held.map((levels) => levels.reduce((peak, [, level]) => Math.max(peak, level), 0)),
    end: boxes.reduce((end, box) => Math.max(end, box.end), 0),
  };
}

/** @param {PanelData} data @param {number} panel @returns {Box[]} */
function indexBoxes(data, panel) {
  const faults = new Set(data.faults);
  const halves = new Map(data.halves);
  const placed = new Array(data.ranks).fill(0);
  return data.boxes.map(([look, microbatch, start, end], number) => ({
    type: "box",
    panel,
    rank: data.looks[look].rank,
    start: start / data.unit,
    end: end / data.unit,
    position: placed[data.looks[look].rank]++,
    look: data.looks[look],
    microbatch,
    half: halves.get(number) ?? null,
    fault: faults.has(number),
  }));
}

/** @param {Item} a @param {Item} b */
function byTime(a, b) {
  return a.start - b.start || a.end - b.end;
}

/** The activations that a rank holds at a time on the axis. @param {Panel} panel @param {number} rank @param {number} time */
export function heldAt({ data }, rank, time) {
  const [, level] = data.held[rank].findLast(([from]) => from / data.unit <= time) ?? [0, 0];
  return level;
}

/** The box of `model` that shows the same action as a box of an earlier model. @param {Model} model @param {Item | null} item */
export function sameBox(model, item) {
  if (item?.type !== "box") return null;
  const path = model.panels[item.panel]?.paths.get(item.microbatch);
  return path?.find(({ look }) => look.stage === item.look.stage && look.kind === item.look.kind) ?? null;
}
