// Making elements. A string child is always text, never markup.

/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/**
 * An attribute that is false, null or undefined is taken away.
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 */
export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {(Node | string)[]} children
 */
export function html(tag, attributes = {}, ...children) {
  const element = setAttributes(document.createElement(tag), attributes);
  element.append(...children);
  return element;
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {(Node | string)[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  const element = setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  element.append(...children);
  return element;
}

/**
 * Make `children` the children of `parent`. One that stays is not moved, since moving it would drop its focus.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function arrange(parent, children) {
  for (const child of [...parent.children]) {
    if (!children.includes(child)) child.remove();
  }
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

/**
 * A type of block that keeps no state, and so is drawn afresh whenever it has changed.
 * @param {Attributes} attributes
 * @param {(block: any) => Element[]} draw
 */
export function redrawn(attributes, draw) {
  return () => {
    const element = html("div", attributes);
    let shown = "";
    /** @param {object} block */
    function update(block) {
      // A screen reader would announce the same notes again.
      if (shown === JSON.stringify(block)) return;
      shown = JSON.stringify(block);
      element.replaceChildren(...draw(block));
    }
    return { element, update };
  };
}

/** @param {string} text @param {() => void} action @param {Attributes} [attributes] */
export function button(text, action, attributes = {}) {
  const element = html("button", { type: "button", class: "bl-button", ...attributes }, text);
  element.addEventListener("click", action);
  return element;
}

/** A button that shows and hides `panel`, which starts hidden. @param {string} text @param {HTMLElement} panel */
export function opener(text, panel) {
  function toggle() {
    panel.hidden = !panel.hidden;
    element.ariaExpanded = String(!panel.hidden);
  }
  const element = button(text, toggle);
  toggle();
  return element;
}

/** @param {{text: string, colour: string}[]} entries */
export function legend(entries) {
  const keys = entries.map(({ text, colour }) => html("span", {}, html("i", { style: `background: ${colour}` }), text));
  return html("div", { class: "bl-legend" }, ...keys);
}
