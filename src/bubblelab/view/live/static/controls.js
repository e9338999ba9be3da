// Sliders, dropdowns and buttons.

import { arrange, button, html, setAttributes } from "./dom.js";

/** @import { Outbox } from "./outbox.js" */

/**
 * @typedef {object} Control
 * @property {"slider" | "stepper" | "choice" | "button"} kind
 * @property {string} name
 * @property {string} label
 * @property {string | number} [value]
 * @property {string} [hint]
 * @property {number} [low]
 * @property {number} [high]
 * @property {number} [step]
 * @property {[string | number, string][]} [options] each a value and its text
 * @property {boolean} [disabled]
 *
 * @typedef {{ element: HTMLElement, update(control: Control): void }} Field
 * @typedef {(outbox: Outbox, name: string) => Field} CreateField
 */

/** @param {Outbox} outbox */
export function controls(outbox) {
  const element = html("div", { class: "bl-controls" });
  /** @type {Map<string, Field>} */
  let fields = new Map();

  /** @param {{ controls: Control[], wide: boolean }} block */
  function update(block) {
    element.classList.toggle("bl-wide", block.wide);
    const before = fields;
    fields = new Map();
    for (const control of block.controls) {
      const field = before.get(control.name) ?? FIELDS[control.kind](outbox, control.name);
      field.element.dataset.control = control.name;
      // A control that has moved on since this page was asked for must not be pulled back.
      if (control.kind === "button" || !outbox.holds(control.name)) field.update(control);
      fields.set(control.name, field);
    }
    const elements = [...fields.values()].map((field) => field.element);
    arrange(element, elements);
  }

  return { element, update };
}

/** @type {CreateField} A stepper is a slider over the places of its options. */
function slider(outbox, name) {
  const label = html("span", { class: "bl-control-label" });
  const input = html("input", { type: "range" });
  const readout = html("span", { class: "bl-readout", "aria-hidden": "true" });
  /** @type {Control["options"]} */
  let options;

  function read() {
    const [value, text] = options?.[input.valueAsNumber] ?? [input.valueAsNumber, input.value];
    readout.textContent = text;
    input.setAttribute("aria-valuetext", text);
    return value;
  }
  input.addEventListener("input", () => outbox.move(name, read()));

  return {
    element: html("label", { class: "bl-control" }, label, input, readout),
    update(control) {
      options = control.options;
      label.textContent = control.label;
      setAttributes(input, { "aria-label": control.label, title: control.hint || null });
      if (options) {
        setAttributes(input, { min: 0, max: options.length - 1 });
        input.value = String(options.findIndex(([value]) => value === control.value));
        read();
      } else {
        setAttributes(input, { min: control.low, max: control.high, step: control.step });
        input.value = String(control.value);
        // The handle snaps to a step, but a value set from Python may lie between two.
        readout.textContent = String(control.value);
        input.setAttribute("aria-valuetext", String(control.value));
      }
    },
  };
}

/** @type {CreateField} */
function choice(outbox, name) {
  const label = html("span", { class: "bl-control-label" });
  const select = html("select");
  /** @type {[string | number, string][]} */
  let options = [];
  select.addEventListener("change", () => outbox.move(name, options[select.selectedIndex][0]));

  return {
    element: html("label", { class: "bl-control" }, label, select),
    update(control) {
      label.textContent = control.label;
      select.setAttribute("aria-label", control.label);
      if (JSON.stringify(options) !== JSON.stringify(control.options)) {
        options = control.options ?? [];
        select.replaceChildren(...options.map(([value, text]) => html("option", { value }, text)));
      }
      select.selectedIndex = options.findIndex(([value]) => value === control.value);
    },
  };
}

/** @type {CreateField} */
function pushButton(outbox, name) {
  const element = button("", () => element.ariaDisabled !== "true" && outbox.press(name));
  return {
    element,
    update(control) {
      element.textContent = control.label;
      // Not `disabled`, which would drop the focus and hand the next key to JupyterLab.
      element.setAttribute("aria-disabled", String(Boolean(control.disabled)));
    },
  };
}

const FIELDS = { slider, stepper: slider, choice, button: pushButton };
