// The timeline block: a picture that answers questions, with no round trip to Python.

import { button, html, legend, opener } from "./dom.js";
import { paintAnswer } from "./timeline-answers.js";
import { WHOLE, magnified, panned, showing } from "./timeline-geometry.js";
import { KEYS, MOVES, firstItem } from "./timeline-keys.js";
import { index, sameBox } from "./timeline-model.js";
import { Picture, part } from "./timeline-picture.js";
import { Player } from "./timeline-player.js";
import { watchPointer } from "./timeline-pointer.js";
import { answer, heldInWords, prefix } from "./timeline-words.js";

/** @import { Question } from "./timeline-answers.js" */
/** @import { Zoom } from "./timeline-geometry.js" */
/** @import { Item, TimelineBlock } from "./timeline-model.js" */

const HINT = "Point at a box to follow its micro-batch, or at a gap to see why the rank waits. Arrow keys work too.";
const GESTURES = "Drag to pan. Pinch, or hold Ctrl and turn the wheel, to zoom. A click keeps an answer.";

export class Timeline {
  /** Under the mouse. It is answered in place of the selection. @type {Item | null} */
  hovered = null;
  /** Chosen by a tap or by keys. @type {Item | null} */
  selected = null;
  critical = false;

  constructor() {
    this.picture = new Picture((scene) => paintAnswer(scene, this.question()));
    this.player = new Player(() => this.showMoment());
    this.criticalButton = button("Critical path", () => this.toggleCritical());
    this.criticalButton.ariaPressed = "false";
    this.zoomButtons = [
      button("−", () => this.magnify(1 / 2), { "aria-label": "Zoom out", title: "Zoom out" }),
      button("+", () => this.magnify(2), { "aria-label": "Zoom in", title: "Zoom in" }),
    ];
    const reset = button("Reset", () => this.reset());
    const keys = keyList();
    const { button: play, scrubber } = this.player;
    const tools = html("div", { class: "bl-tools bl-timeline-tools" });
    tools.append(play, scrubber, this.criticalButton, ...this.zoomButtons, reset, opener("Keys", keys));

    this.guide = part("div", "guide");
    this.answer = part("div", "answer");
    this.whichPanel = part("span", "unseen"); // the eye has the outline for this
    this.status = part("div", "status", this.whichPanel, this.answer);
    this.status.role = "status";
    this.foot = part("div", "foot", this.guide, this.status);
    this.remark = part("div", "remark");
    this.element = part("div", "block", tools, keys, this.picture.element, this.remark, this.foot);

    Object.assign(this.picture.element, { tabIndex: 0, role: "application", ariaRoleDescription: "timeline" });
    this.picture.element.addEventListener("keydown", (event) => this.press(event));
    watchPointer(this.picture, {
      hover: (item) => this.hover(item),
      tap: (item) => this.select(item === this.selected ? null : item),
      zoomTo: (zoom) => this.zoomTo(zoom),
    });
  }

  /** @param {TimelineBlock} block */
  update(block) {
    const model = index(block);
    this.hovered = null;
    this.selected = sameBox(model, this.selected);
    this.player.button.hidden = !block.playable;
    this.player.scrubber.hidden = !block.playable;
    // About three actions a second on a short row, and never longer than half a minute.
    const longestRow = Math.max(...model.panels.flatMap((panel) => panel.rows.map((row) => row.length)));
    this.player.seconds = Math.min(30, 4 + longestRow / 3);
    this.guide.replaceChildren(legend(block.legend), HINT);
    this.remark.textContent = block.remark;
    const names = block.panels.map(({ title, note }) => `${title} ${note}`).join("; ");
    this.picture.element.ariaLabel = `${names}. Arrow keys move between boxes and gaps; the Keys button lists the rest.`;
    this.picture.show(model);
    this.zoomTo(this.picture.zoom);
    this.describeScrubber();
    this.say();
  }

  dispose() {
    this.player.dispose();
    this.picture.dispose();
  }

  /** @returns {Question} */
  question() {
    const { share } = this.player;
    const time = share === null ? null : share * (this.picture.model?.end ?? 0);
    return { item: this.hovered ?? this.selected, critical: this.critical, time };
  }

  respond() {
    this.picture.paintUpper();
    this.say();
  }

  say() {
    const { model } = this.picture;
    if (!model) return;
    const question = this.question();
    const lines = answer(model, question);
    // Read aloud at every frame of the animation, the answer would drown all else.
    this.status.ariaLive = this.player.playing ? "off" : "polite";
    if (lines.join("") !== this.answer.textContent) {
      this.whichPanel.textContent = question.item && prefix(model, model.panels[question.item.panel]);
      this.answer.replaceChildren(...lines.map((line) => part("div", "line", line)));
    }
    this.guide.style.visibility = lines.length ? "hidden" : "";
    // While the step plays, the foot only grows, so that what lies below it does not shake.
    this.foot.style.minHeight = this.player.playing ? `${this.foot.offsetHeight}px` : "";
  }

  describeScrubber() {
    const { model } = this.picture;
    if (!model || this.player.playing) return;
    const time = this.question().time ?? 0;
    const moment = answer(model, { item: null, critical: false, time });
    this.player.scrubber.ariaValueText = [...moment, heldInWords(model, time)].join(" ");
  }

  /** @param {Item | null} item */
  hover(item) {
    if (item === this.hovered) return;
    this.hovered = item;
    this.respond();
  }

  /** @param {Item | null} item */
  select(item) {
    this.hovered = null;
    this.selected = item;
    this.respond();
  }

  showMoment() {
    const { share } = this.player;
    this.selected = null;
    if (share !== null) this.zoomTo(showing(this.picture.zoom, share, share));
    this.describeScrubber();
    this.respond();
  }

  toggleCritical() {
    this.critical = !this.critical;
    this.criticalButton.ariaPressed = String(this.critical);
    this.select(null);
  }

  clear() {
    if (this.critical) this.toggleCritical();
    this.hovered = null;
    this.player.stopAt(null);
  }

  reset() {
    this.clear();
    this.zoomTo(WHOLE);
  }

  /** @param {Zoom} zoom */
  zoomTo(zoom) {
    if (zoom !== this.picture.zoom) this.picture.zoomTo(zoom);
    this.zoomButtons[0].ariaDisabled = String(zoom === WHOLE);
    this.picture.element.classList.toggle("bl-timeline-zoomed", zoom !== WHOLE);
  }

  /** About the selection or the moment, if one is in view, and else about the left edge. @param {number} factor */
  magnify(factor) {
    const { zoom, model } = this.picture;
    const centre = this.selected && model ? (this.selected.start + this.selected.end) / 2 / model.end : this.player.share;
    const about = ((centre ?? zoom.from) - zoom.from) / (zoom.to - zoom.from);
    this.zoomTo(magnified(zoom, factor, about >= 0 && about <= 1 ? about : 0.5));
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
    const key = event.key.toLowerCase();
    if (event.shiftKey && (key === "arrowleft" || key === "arrowright")) {
      this.zoomTo(panned(this.picture.zoom, key === "arrowleft" ? -0.25 : 0.25));
    } else if (key in MOVES) this.move(key);
    else if (key === "+" || key === "=") this.magnify(2);
    else if (key === "-") this.magnify(1 / 2);
    else if (key === "0") this.zoomTo(WHOLE);
    else if (key === "c") this.toggleCritical();
    else if (key === " " && this.picture.model?.block.playable) this.player.toggle();
    else if (key === "escape" && (this.selected || this.critical || this.player.share !== null)) this.clear();
    else return;
    event.preventDefault();
  }

  /** @param {string} key */
  move(key) {
    const { model, zoom } = this.picture;
    if (!model) return;
    const item = this.selected ? MOVES[key](model, this.selected) : firstItem(model, zoom.from * model.end);
    if (!item) return;
    if (this.player.playing) this.player.toggle();
    this.zoomTo(showing(zoom, item.start / model.end, item.end / model.end));
    this.select(item);
  }
}

function keyList() {
  const entries = KEYS.map(([keys, effect]) => part("span", "entry", part("kbd", "key", keys), effect));
  return part("div", "keys", "With the picture in focus:", ...entries, part("span", "gestures", GESTURES));
}
