// Figures as text, which a screen reader can read and a learner can copy.

import { html } from "./dom.js";

/**
 * @typedef {{ name: string, heading: string, cells: string[] }} Row
 * @typedef {{ columns: string[], rows: Row[], caption: string, chosen: string | null }} Table
 */

export function create() {
  // It scrolls sideways on a phone, so keys must be able to reach it.
  const element = html("div", { class: "bl-table", tabindex: 0, role: "group", "aria-label": "Figures" });
  return {
    element,
    /** @param {Table} block */
    update({ columns, rows, caption, chosen }) {
      const headings = columns.map((column) => html("th", { scope: "col" }, column));
      const lines = rows.map(({ name, heading, cells }) =>
        html(
          "tr",
          { class: name === chosen && "bl-chosen" },
          html("th", { scope: "row" }, heading),
          ...cells.map((cell) => html("td", { class: `bl-value-${name}` }, cell)),
        ),
      );
      const table = html("table");
      if (caption) table.append(html("caption", {}, caption));
      if (columns.some(Boolean)) table.append(html("thead", {}, html("tr", {}, html("td"), ...headings)));
      table.append(html("tbody", {}, ...lines));
      element.replaceChildren(table);
    },
  };
}
