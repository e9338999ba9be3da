// A page: the blocks that an app describes, kept up to date.

import { create as chart } from "./chart.js";
import { create as controls } from "./controls.js";
import { arrange, html } from "./dom.js";
import { create as editor } from "./editor.js";
import { create as notes } from "./notes.js";
import { create as table } from "./table.js";
import { create as text } from "./text.js";
import { create as timeline } from "./timeline.js";

/**
 * @typedef {{ type: string, id: string }} Block
 * @typedef {{ name: string, label: string, blocks: Block[] }} Page
 * @typedef {(name: string, value: unknown) => void} Send
 * @typedef {{ element: Element, update(block: any): void, dispose?(): void }} View
 *
 * @typedef {object} Connection Every event that is sent must be answered with a page.
 * @property {() => Page} page
 * @property {(callback: (page: Page) => void) => () => void} onPage
 * @property {Send} send
 */

/** @type {Record<string, (send: Send) => View>} */
const BLOCK_TYPES = {
  chart,
  controls,
  editor,
  notes,
  table,
  text,
  timeline,
};

/**
 * @param {Element} element
 * @param {Connection} connection
 * @returns {() => void} takes the page away again
 */
export function mount(element, connection) {
  // JupyterLab reads a bare key as a command: "m" would turn the cell into Markdown.
  const root = html("div", { role: "group", "data-lm-suppress-shortcuts": "true" });
  root.addEventListener("keydown", (event) => event.stopPropagation());
  element.append(root);

  /** @type {Map<string, View>} kept from page to page, so that focus and zoom survive */
  let views = new Map();
  /** @type {Send} */
  const send = (name, value) => connection.send(name, value);

  /** @param {Page} page */
  function show(page) {
    root.className = `bl-page bl-page-${page.name}`;
    root.setAttribute("aria-label", page.label);
    const before = views;
    views = new Map();
    for (const block of page.blocks) {
      const key = `${block.type} ${block.id}`;
      const view = before.get(key) ?? BLOCK_TYPES[block.type](send);
      view.element.setAttribute("data-block", block.id);
      views.set(key, view);
      before.delete(key);
    }
    before.forEach((view) => view.dispose?.());
    const shown = [...views.values()];
    const elements = shown.map((view) => view.element);
    arrange(root, elements);
    shown.forEach((view, place) => view.update(page.blocks[place]));
  }

  show(connection.page());
  const unsubscribe = connection.onPage(show);
  return () => {
    unsubscribe();
    views.forEach((view) => view.dispose?.());
    views.clear();
    root.remove();
  };
}
