// The picture as an element: it keeps itself laid out and painted as its width, its zoom and the theme change.
// Boxes lie on one canvas and answers on another, so that an answer never repaints the boxes.

import { html } from "./dom.js";
import { TITLE_HEIGHT, WHOLE, itemAt, layOut } from "./timeline-geometry.js";
import { freshPen, paintTimeline, themeOf } from "./timeline-paint.js";

/** @import { Zoom } from "./timeline-geometry.js" */
/** @import { Model } from "./timeline-model.js" */
/** @import { Scene } from "./timeline-paint.js" */

const THEME_ATTRIBUTES = ["data-jp-theme-name", "data-jp-theme-light", "data-theme"];

/** @template {keyof HTMLElementTagNameMap} Tag @param {Tag} tag @param {string} name @param {(Node | string)[]} children */
export function part(tag, name, ...children) {
  return html(tag, { class: `bl-timeline-${name}` }, ...children);
}

export class Picture {
  /** @param {(scene: Scene) => void} paintOver draws on the upper canvas @param {number} [tallestRow] */
  constructor(paintOver, tallestRow) {
    this.paintOver = paintOver;
    this.tallestRow = tallestRow;
    this.lower = part("canvas", "layer");
    this.upper = part("canvas", "layer");
    this.titles = part("div", "titles");
    this.element = part("div", "picture", this.lower, this.upper, this.titles);
    /** @type {Model | null} */
    this.model = null;
    /** What was last painted. @type {Scene | null} */
    this.scene = null;
    this.zoom = WHOLE;
    this.resizes = new ResizeObserver(() => {
      if (this.element.clientWidth !== this.scene?.layout.width) this.paint();
    });
    this.resizes.observe(this.element);
    // A canvas does not follow the style sheet. Hosts name their theme on the body, or leave it to the system.
    this.repaint = () => this.paint();
    this.themes = new MutationObserver(this.repaint);
    this.themes.observe(document.body, { attributeFilter: THEME_ATTRIBUTES });
    this.systemTheme = matchMedia("(prefers-color-scheme: dark)");
    this.systemTheme.addEventListener("change", this.repaint);
  }

  /** @param {Model} model */
  show(model) {
    this.model = model;
    const { panels, height } = layOut(model, 0, WHOLE, this.tallestRow);
    const titles = model.panels.map(({ data }, at) => {
      const title = part("div", "title", part("span", "name", data.title), part("span", "note", data.note));
      title.title = `${data.title}: ${data.note}`; // a narrow page cuts it short
      title.style.top = `${panels[at].top - TITLE_HEIGHT}px`;
      return title;
    });
    this.titles.replaceChildren(...titles);
    this.element.style.height = `${height}px`;
    this.paint();
  }

  /** @param {Zoom} zoom */
  zoomTo(zoom) {
    this.zoom = zoom;
    this.paint();
  }

  paint() {
    const { model, element } = this;
    // JupyterLab hides everything for the moment in which it changes theme.
    const width = element.clientWidth || this.scene?.layout.width;
    if (!model || !width) return;
    const layout = layOut(model, width, this.zoom, this.tallestRow);
    const theme = themeOf(element);
    this.titles.style.width = `${layout.right}px`;
    this.scene = { pen: freshPen(this.lower, layout, theme), model, layout, theme };
    paintTimeline(this.scene);
    this.paintUpper();
  }

  paintUpper() {
    const { scene } = this;
    if (scene) this.paintOver({ ...scene, pen: freshPen(this.upper, scene.layout, scene.theme) });
  }

  /** Where an event happened, in the picture's own pixels. @param {MouseEvent} event */
  pointOf(event) {
    const { left, top } = this.element.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  /** @param {MouseEvent} event */
  itemUnder(event) {
    const { x, y } = this.pointOf(event);
    return this.scene && itemAt(this.scene.model, this.scene.layout, x, y);
  }

  dispose() {
    this.resizes.disconnect();
    this.themes.disconnect();
    this.systemTheme.removeEventListener("change", this.repaint);
  }
}
