// The blocks that hold only words.

import { html, redrawn } from "./dom.js";

/**
 * @typedef {{ name: string, heading: string, cells: string[] }} Row
 * @typedef {{ columns: string[], rows: Row[], caption: string, chosen: string | null }} Table
 * @typedef {{ notes: string[] }} Notes
 * @typedef {{ title: string, code: string, paragraphs: string[] }} Section
 * @typedef {{ sections: Section[] }} Text
 */

/** Sentences about what was refused, or what is going on. */
export const notes = redrawn({ class: "bl-notes", role: "status" }, (/** @type {Notes} */ { notes }) => notes.map(paragraph));

/** Titled sections of code and prose. */
export const text = redrawn({ class: "bl-text" }, (/** @type {Text} */ block) => block.sections.map(section));

/** Figures that a screen reader can read and a learner can copy. It scrolls on a phone, so keys must reach it. */
export const table = redrawn({ class: "bl-table", tabindex: 0, role: "group", "aria-label": "Figures" }, figures);

/** @param {string} words */
function paragraph(words) {
  return html("p", {}, words);
}

/** @param {Section} section */
function section({ title, code, paragraphs }) {
  const element = html("div", { class: "bl-section" }, html("strong", {}, title));
  if (code) element.append(html("pre", { tabindex: 0 }, code));
  element.append(...paragraphs.map(paragraph));
  return element;
}

/** @param {Table} block */
function figures({ columns, rows, caption, chosen }) {
  const headings = columns.map((column) => html("th", { scope: "col" }, column));
  const lines = rows.map(({ name, heading, cells }) =>
    html(
      "tr",
      { class: name === chosen && "bl-chosen" },
      html("th", { scope: "row" }, heading),
      ...cells.map((cell) => html("td", { class: `bl-value-${name}` }, cell)),
    ),
  );
  const element = html("table");
  if (caption) element.append(html("caption", {}, caption));
  if (columns.some(Boolean)) element.append(html("thead", {}, html("tr", {}, html("td"), ...headings)));
  element.append(html("tbody", {}, ...lines));
  return [element];
}
