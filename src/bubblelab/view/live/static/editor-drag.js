// Mouse and touch: carry a box along its row, or drag the background to scroll.

import { rectOf } from "./timeline-geometry.js";

/** @import { Box, Item } from "./timeline-model.js" */
/** @import { Scene } from "./timeline-paint.js" */
/** @import { Picture } from "./timeline-picture.js" */

/**
 * A box in the air, `offset` pixels from home. Dropped now, it would take the index `place`, which is at `x`.
 * @typedef {{box: Box, offset: number, place: number, x: number}} Drag
 *
 * @typedef {object} Listener
 * @property {(item: Item | null) => void} hover
 * @property {(item: Item | null) => void} grab
 * @property {(drag: Drag | null) => void} carry
 * @property {(drag: Drag) => void} drop
 */

const TAP = 4; // pixels that a press may wander and still be a tap
const EDGE = 20; // a box that is carried this near the edge scrolls the picture

/** @param {Picture} picture @param {HTMLElement} scroller @param {Listener} listener */
export function watchDragging(picture, scroller, listener) {
  const { element } = picture;
  /** @type {{item: Item | null, x: number} | null} */
  let pressed = null;
  /** @type {Drag | null} */
  let drag = null;

  function letGo() {
    pressed = null;
    drag = null;
    listener.carry(null);
  }

  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !event.isPrimary) return;
    pressed = { item: picture.itemUnder(event), x: picture.pointOf(event).x };
    element.setPointerCapture(event.pointerId);
    listener.grab(pressed.item);
  });

  element.addEventListener("pointermove", (event) => {
    if (!event.isPrimary || !picture.scene) return;
    if (!pressed) return listener.hover(picture.itemUnder(event));
    const { x } = picture.pointOf(event);
    const offset = x - pressed.x;
    if (pressed.item?.type !== "box") {
      scroller.scrollLeft -= offset;
    } else if (drag || Math.abs(offset) > TAP) {
      drag = { box: pressed.item, offset, ...landing(picture.scene, pressed.item, x) };
      listener.carry(drag);
      const { left, right } = scroller.getBoundingClientRect();
      if (event.clientX < left + EDGE) scroller.scrollLeft -= EDGE / 2;
      if (event.clientX > right - EDGE) scroller.scrollLeft += EDGE / 2;
    }
  });

  element.addEventListener("pointerup", (event) => {
    if (!event.isPrimary) return;
    if (drag && drag.place !== drag.box.position) listener.drop(drag);
    letGo();
  });
  element.addEventListener("pointercancel", letGo);
  element.addEventListener("keydown", (event) => event.key === "Escape" && letGo());
  element.addEventListener("pointerleave", () => listener.hover(null));
}

/** A box lands after every other whose middle the pointer has passed. @param {Scene} scene @param {Box} box @param {number} pointer */
function landing({ model, layout }, box, pointer) {
  const row = model.panels[0].boxes.filter((other) => other.rank === box.rank);
  const others = row.filter((other) => other.position !== box.position).map((other) => rectOf(layout, other));
  const place = others.filter(({ x, width }) => x + width / 2 < pointer).length;
  const before = others[place - 1];
  const earliest = before ? before.x + before.width : layout.left;
  const latest = others[place]?.x ?? layout.right;
  return { place, x: Math.min(latest, Math.max(earliest, pointer)) };
}
