// The editor block: choose a box and ask Python to change the schedule. Python answers with the new picture.

import { button, html } from "./dom.js";
import { watchDragging } from "./editor-drag.js";
import { nameOf, neverRuns, paintEditing } from "./editor-paint.js";
import { TextBox, keep } from "./editor-text.js";
import { rectOf } from "./timeline-geometry.js";
import { MOVES } from "./timeline-keys.js";
import { index, sameBox } from "./timeline-model.js";
import { Picture } from "./timeline-picture.js";
import { answer } from "./timeline-words.js";

/** @import { Drag } from "./editor-drag.js" */
/** @import { Outbox } from "./outbox.js" */
/** @import { Box, Item, Model, TimelineBlock } from "./timeline-model.js" */

/**
 * What editor/app.py sends.
 * @typedef {object} EditorBlock
 * @property {TimelineBlock} timeline
 * @property {number | null} stop the boxes from this time on never run
 * @property {[first: number, then: number][]} links boxes that hold each other up
 * @property {number} key tells this puzzle or starting schedule from others
 * @property {number | null} par the time by which the step is to end
 * @property {Record<string, {event: string, label: string}>} reshape by kind of action
 * @property {Record<"undo" | "redo" | "reset", boolean>} can
 * @property {string} text
 */

const ROW_HEIGHT = 34;
const NARROWEST_BOX = 13; // pixels; the picture scrolls sideways before its boxes get too thin to grab
const WIDEST_PICTURE = 6000;
const MARGINS = 134; // the ranks' names and their gauges

export class Editor {
  /** @type {EditorBlock | null} */
  block = null;
  /** @type {Item | null} */
  hovered = null;
  /** @type {Item | null} */
  selected = null;
  /** @type {Drag | null} */
  drag = null;

  /** @param {Outbox} outbox */
  constructor(outbox) {
    this.outbox = outbox;
    this.picture = new Picture((scene) => this.block && paintEditing(scene, this.block, this), ROW_HEIGHT);
    this.buttons = {
      earlier: button("← Earlier", () => this.shift(-1)),
      later: button("Later →", () => this.shift(1)),
      reshape: button("Split into I and W", () => this.reshape()),
      undo: button("Undo", () => this.ask("undo")),
      redo: button("Redo", () => this.ask("redo")),
      reset: button("Reset", () => this.ask("reset")),
    };
    this.buttons.reshape.classList.add("bl-editor-reshape");
    this.buttons.undo.classList.add("bl-editor-undo");
    this.textBox = new TextBox((text) => this.ask("paste", text));
    this.scroller = html("div", { class: "bl-editor-scroller" }, this.picture.element);
    this.guide = html("div", { class: "bl-editor-guide" });
    this.answer = html("div", { role: "status" });
    this.element = html(
      "div",
      { class: "bl-editor" },
      html("div", { class: "bl-tools" }, ...Object.values(this.buttons), this.textBox.button),
      this.textBox.element,
      this.scroller,
      html("div", { class: "bl-editor-foot" }, this.guide, this.answer),
    );

    Object.assign(this.picture.element, { tabIndex: 0, role: "application", ariaRoleDescription: "editor" });
    this.picture.element.addEventListener("keydown", (event) => this.press(event));
    watchDragging(this.picture, this.scroller, {
      hover: (item) => this.show({ hovered: item }),
      grab: (item) => this.show({ selected: item, hovered: null }),
      carry: (drag) => this.show({ drag }),
      drop: ({ box, place }) => this.ask("move", { action: nameOf(box), place }),
    });
    this.picture.element.addEventListener("dblclick", () => this.reshape());
  }

  /** @param {EditorBlock} block */
  update(block) {
    const model = index(block.timeline);
    const first = !this.block;
    this.block = block;
    const splitting = "B" in block.reshape ? ", S splits or joins" : "";
    const keys = `arrows choose, Shift with ← or → moves${splitting}, Z undoes, Y redoes`;
    this.guide.textContent = `Drag a box along its row. Point at a gap to see why the rank waits. Keys: ${keys}.`;
    this.picture.element.ariaLabel = `${model.panels[0].data.title}. Keys: ${keys}.`;
    this.picture.element.style.minWidth = `${leastWidth(model)}px`;
    this.textBox.update(block.text);
    this.selected = this.selected?.type === "box" ? successor(model, this.selected) : null;
    this.hovered = null;
    this.picture.show(model);
    this.show({});
    this.scrollToSelection();
    const earlier = keep(block);
    if (first && earlier) this.ask("paste", earlier);
  }

  dispose() {
    this.picture.dispose();
  }

  get selectedBox() {
    return this.selected?.type === "box" ? this.selected : null;
  }

  /** @param {Partial<Pick<Editor, "hovered" | "selected" | "drag">>} change */
  show(change) {
    Object.assign(this, change);
    const { block, selectedBox: box, buttons } = this;
    const { model } = this.picture;
    if (!block || !model) return;
    const reshape = box && block.reshape[box.look.kind];
    enable(buttons.earlier, Boolean(box?.position));
    enable(buttons.later, box !== null && box.position < boxesOf(model, box.rank).length - 1);
    enable(buttons.reshape, Boolean(reshape));
    enable(buttons.undo, block.can.undo);
    enable(buttons.redo, block.can.redo);
    enable(buttons.reset, block.can.reset);
    buttons.reshape.hidden = !("B" in block.reshape);
    buttons.reshape.textContent = (reshape || block.reshape.B)?.label ?? "";

    const item = this.hovered ?? this.selected;
    const words = item ? describe(model, block, item) : "";
    if (this.answer.textContent !== words) this.answer.textContent = words;
    this.picture.element.style.cursor = this.drag ? "grabbing" : this.hovered?.type === "box" ? "grab" : "";
    this.picture.paintUpper();
  }

  /** @param {string} name @param {unknown} value */
  ask(name, value = null) {
    this.outbox.inTurn(() => [name, value]);
  }

  /** @param {number} places */
  shift(places) {
    this.outbox.inTurn(() => {
      const box = this.selectedBox;
      return box && ["move", { action: nameOf(box), place: Math.max(0, box.position + places) }];
    });
  }

  reshape() {
    this.outbox.inTurn(() => {
      const box = this.selectedBox;
      const reshape = box && this.block?.reshape[box.look.kind];
      return box && reshape ? [reshape.event, nameOf(box)] : null;
    });
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const key = event.key.toLowerCase();
    const command = event.ctrlKey || event.metaKey;
    if (event.altKey || (command && key !== "z" && key !== "y")) return;
    if (key === "z") this.ask(event.shiftKey ? "redo" : "undo");
    else if (key === "y") this.ask("redo");
    else if (key === "s") this.reshape();
    else if (key === "arrowleft" && event.shiftKey) this.shift(-1);
    else if (key === "arrowright" && event.shiftKey) this.shift(1);
    else if (key === "escape" && this.selected) this.show({ selected: null, hovered: null, drag: null });
    else if (key in MOVES && !event.shiftKey) this.outbox.inTurn(() => this.choose(key));
    else return;
    event.preventDefault();
  }

  /** @param {string} key @returns {null} there is nothing to ask Python */
  choose(key) {
    const { model } = this.picture;
    if (!model) return null;
    const item = this.selected ? MOVES[key](model, this.selected) : model.panels[0].boxes[0];
    this.show({ selected: item ?? this.selected, hovered: null });
    this.scrollToSelection();
    return null;
  }

  scrollToSelection() {
    const { scene } = this.picture;
    if (!scene || !this.selected) return;
    const { x, width } = rectOf(scene.layout, this.selected);
    const { scrollLeft, clientWidth } = this.scroller;
    if (x < scrollLeft || x + width > scrollLeft + clientWidth) this.scroller.scrollLeft = x - clientWidth / 2;
  }
}

/** The same action in a new picture; or, if it was split or joined, what took its place. @param {Model} model @param {Box} box */
function successor(model, box) {
  const path = model.panels[0].paths.get(box.microbatch) ?? [];
  const ofStage = path.filter((other) => other.look.stage === box.look.stage);
  const inItsPlace = ofStage.find((other) => other.position === box.position);
  return sameBox(model, box) ?? inItsPlace ?? ofStage.at(-1) ?? null;
}

/** @param {Model} model @param {number} rank */
function boxesOf(model, rank) {
  return model.panels[0].boxes.filter((box) => box.rank === rank);
}

/** @param {Model} model */
function leastWidth(model) {
  const lengths = model.panels[0].boxes.map((box) => box.end - box.start).filter((length) => length > 0);
  return Math.min(WIDEST_PICTURE, MARGINS + Math.floor((NARROWEST_BOX * model.end) / Math.min(...lengths)));
}

/** @param {Model} model @param {EditorBlock} block @param {Item} item */
function describe(model, block, item) {
  if (item.type === "gap" || block.stop === null) return answer(model, { item, critical: false, time: null })[0];
  const what = item.look.says.replaceAll("{m}", String(item.microbatch));
  return `${what}, in place ${item.position + 1} of its row. It ${neverRuns(block, item) ? "never runs" : "runs"}.`;
}

/** Not `disabled`, which would drop the focus. @param {HTMLElement} element @param {boolean} enabled */
function enable(element, enabled) {
  element.ariaDisabled = String(!enabled);
}
