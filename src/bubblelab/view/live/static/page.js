// A page: the blocks that an app describes, kept up to date.

import { notes, table, text } from "./blocks.js";
import { chart } from "./chart.js";
import { controls } from "./controls.js";
import { arrange, html } from "./dom.js";
import { Editor } from "./editor.js";
import { Outbox } from "./outbox.js";
import { Timeline } from "./timeline.js";

/**
 * @typedef {{ type: string, id: string }} Block
 * @typedef {{ label: string, blocks: Block[] }} Page
 * @typedef {{ element: Element, update(block: any): void, dispose?(): void }} View
 *
 * @typedef {object} Connection Every event that is sent must be answered with a page.
 * @property {() => Page} page
 * @property {(callback: (page: Page) => void) => () => void} onPage
 * @property {(name: string, value: unknown) => void} send
 */

/** @type {Record<string, (outbox: Outbox) => View>} */
const BLOCK_TYPES = {
  chart,
  controls,
  editor: (outbox) => new Editor(outbox),
  notes,
  table,
  text,
  timeline: () => new Timeline(),
};
const LATE = "Python is busy, so the picture does not show your last change yet.";

/**
 * JupyterLab reads a bare key as a command: "m" would turn the cell into Markdown. So those stay in the page,
 * as does any key that a block has used. Shortcuts such as Ctrl+S and Shift+Enter go on to the notebook.
 * @param {KeyboardEvent} event
 */
function shareKey(event) {
  const shortcut = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
  if (event.defaultPrevented || !(shortcut || event.key === "Escape")) return event.stopPropagation();
  const cell = /** @type {Element} */ (event.target).closest(".jp-Cell");
  if (event.key === "Escape" && cell instanceof HTMLElement) cell.focus({ preventScroll: true });
}

/**
 * @param {Element} element
 * @param {Connection} connection
 * @returns {() => void} takes the page away again
 */
export function mount(element, connection) {
  const root = html("div", { class: "bl-page", role: "group" });
  root.addEventListener("keydown", shareKey);
  element.append(root);

  const waiting = html("div", { class: "bl-waiting", "aria-live": "polite" });
  const outbox = new Outbox(connection.send, (late) => waiting.replaceChildren(...(late ? [html("p", {}, LATE)] : [])));
  /** @type {Map<string, View>} kept from page to page, so that focus and zoom survive */
  let views = new Map();

  /** @param {Page} page */
  function show(page) {
    root.setAttribute("aria-label", page.label);
    const before = views;
    views = new Map();
    for (const block of page.blocks) {
      const key = `${block.type} ${block.id}`;
      const view = before.get(key) ?? BLOCK_TYPES[block.type](outbox);
      view.element.setAttribute("data-block", block.id);
      views.set(key, view);
      before.delete(key);
    }
    before.forEach((view) => view.dispose?.());
    const shown = [...views.values()];
    const elements = shown.map((view) => view.element);
    arrange(root, elements.toSpliced(1, 0, waiting));
    shown.forEach((view, place) => view.update(page.blocks[place]));
  }

  const unsubscribe = connection.onPage((page) => {
    show(page);
    outbox.answered();
  });
  show(connection.page());
  return () => {
    unsubscribe();
    views.forEach((view) => view.dispose?.());
    views.clear();
    root.remove();
  };
}
