// Sentences about what was refused, or what is going on.

import { html } from "./dom.js";

export function create() {
  const element = html("div", { class: "bl-notes", role: "status" });
  let shown = "";
  return {
    element,
    /** @param {{ notes: string[] }} block */
    update({ notes }) {
      // A screen reader would announce the same notes again.
      if (shown === JSON.stringify(notes)) return;
      shown = JSON.stringify(notes);
      element.replaceChildren(...notes.map((note) => html("p", {}, note)));
    },
  };
}
