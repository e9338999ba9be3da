// Mouse and touch: hover, tap, drag to pan, pinch or Ctrl with the wheel to zoom.

import { magnified, panned } from "./timeline-geometry.js";

/** @import { Zoom } from "./timeline-geometry.js" */
/** @import { Item } from "./timeline-model.js" */
/** @import { Picture } from "./timeline-picture.js" */
/** @typedef {{hover(item: Item | null): void, tap(item: Item | null): void, zoomTo(zoom: Zoom): void}} Listener */

const TAP = 5; // pixels that a press may wander and still be a tap
const LINE = 30; // pixels, where a wheel counts in lines

/** @param {Picture} picture @param {Listener} listener */
export function watchPointer(picture, listener) {
  const { element } = picture;
  /** Where each finger or button that is down was last seen. @type {Map<number, number>} */
  const pressed = new Map();
  let dragging = false;

  /** A place across the picture as a share of the time axis. @param {number} x */
  function share(x) {
    const { left, right } = picture.scene?.layout ?? { left: 0, right: 1 };
    return (x - left) / (right - left);
  }

  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    pressed.set(event.pointerId, picture.pointOf(event).x);
    dragging = pressed.size > 1;
    element.setPointerCapture(event.pointerId);
  });

  element.addEventListener("pointermove", (event) => {
    const before = pressed.get(event.pointerId);
    if (before === undefined) return listener.hover(picture.itemUnder(event));
    const { x } = picture.pointOf(event);
    dragging ||= Math.abs(x - before) > TAP;
    if (!dragging) return;
    pressed.set(event.pointerId, x);
    const other = [...pressed].find(([id]) => id !== event.pointerId)?.[1];
    if (other === undefined) return listener.zoomTo(panned(picture.zoom, share(before) - share(x)));
    const apart = (/** @type {number} */ from) => Math.max(TAP, Math.abs(from - other));
    listener.zoomTo(magnified(picture.zoom, apart(x) / apart(before), share(other)));
  });

  element.addEventListener("pointerup", (event) => {
    if (pressed.delete(event.pointerId) && !dragging) listener.tap(picture.itemUnder(event));
  });
  element.addEventListener("pointercancel", (event) => pressed.delete(event.pointerId));
  element.addEventListener("pointerleave", () => listener.hover(null));

  element.addEventListener(
    "wheel",
    (event) => {
      const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : LINE;
      const zoomed = picture.zoom.to - picture.zoom.from < 1;
      if (event.ctrlKey || event.metaKey) {
        const turn = Math.max(-50, Math.min(50, event.deltaY * pixels));
        listener.zoomTo(magnified(picture.zoom, Math.exp(-turn / 100), share(picture.pointOf(event).x)));
      } else if (zoomed && Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        listener.zoomTo(panned(picture.zoom, share(event.deltaX * pixels) - share(0)));
      } else {
        return; // a plain wheel scrolls the page
      }
      event.preventDefault();
    },
    { passive: false },
  );
}
