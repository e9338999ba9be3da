// One live picture: the course's own front end, connected to an app in a worker.

import { mount } from "./page.js";
import { Stopped } from "./python.js";

/** @typedef {Parameters<typeof mount>[1]} Connection */
/** @typedef {ReturnType<Connection["page"]>} Page */

const PATIENCE = 1000; // milliseconds of work before Stop is offered
const LIVE = "Live. Python is running in your browser.";

export class Picture {
  /** @type {Page | null} */
  #page = null;
  /** @type {Set<(page: Page) => void>} */
  #listeners = new Set();
  /** @type {[string, unknown][]} what the reader did while Python was busy */
  #events = [];
  #busy = false;

  /**
   * @param {Element} element
   * @param {number} number tells it from the page's other pictures
   * @param {import("./python.js").Python} python
   */
  constructor(element, number, python) {
    this.element = element;
    this.number = number;
    this.python = python;
    this.spec = JSON.parse(element.getAttribute("data-spec") ?? "");
    this.startButton = /** @type {HTMLButtonElement} */ (element.querySelector(".book-start"));
    this.stopButton = /** @type {HTMLButtonElement} */ (element.querySelector(".book-stop"));
    this.status = /** @type {HTMLElement} */ (element.querySelector(".book-status"));
    this.stopButton.addEventListener("click", () => python.end(new Stopped()));
  }

  /**
   * @param {string} name
   * @param {unknown} value
   */
  send(name, value) {
    this.#events.push([name, value]);
    this.start();
  }

  /** Ask Python for the page, and again for as long as events keep coming. */
  async start() {
    if (this.#busy) return;
    this.#busy = true;
    if (!this.python.ready) this.#say("Starting Python…");
    const watch = setInterval(() => this.#offerStop(), PATIENCE);
    try {
      do {
        const request = { picture: this.number, spec: this.spec, events: this.#events.splice(0) };
        const { page, spec } = JSON.parse(await this.python.ask(request));
        this.spec = spec ?? this.spec;
        this.#show(page);
      } while (this.#events.length);
      this.#say(LIVE);
    } catch (error) {
      this.#recover(error);
    }
    clearInterval(watch);
    this.#withdrawStop();
    this.#busy = false;
  }

  /** @param {unknown} error */
  #recover(error) {
    // The controls go back to what the picture shows. Any events that they had held back are dropped too.
    do {
      this.#events = [];
      if (this.#page) this.#show(this.#page);
    } while (this.#events.length);
    if (error instanceof Stopped) {
      const picture = this.#page ? " The picture is the last one that finished." : "";
      this.#say(`Stopped.${picture} Python starts afresh when it is next needed.`);
    } else {
      const cause = String(error instanceof Error ? error.message : error).trim().split("\n").at(-1);
      this.#say(`Python failed, and starts afresh when it is next needed. ${cause}`);
    }
  }

  #offerStop() {
    if (!this.python.ready) return;
    this.stopButton.hidden = false;
    this.#say("Python is still working.");
  }

  #withdrawStop() {
    if (document.activeElement === this.stopButton) this.#moveFocus();
    this.stopButton.hidden = true;
  }

  /** A button that is about to be hidden hands the focus on, so that the keys keep their place. */
  #moveFocus() {
    this.status.tabIndex = -1;
    this.status.focus({ preventScroll: true });
  }

  /** @param {string} sentence */
  #say(sentence) {
    if (this.status.textContent !== sentence) this.status.textContent = sentence;
  }

  /** @param {Page} page */
  #show(page) {
    const first = !this.#page;
    this.#page = page;
    if (first) this.#mount();
    else for (const listener of this.#listeners) listener(page);
  }

  #mount() {
    const still = this.element.querySelector(".book-still");
    if (still) {
      if (document.activeElement === this.startButton) this.#moveFocus();
      this.startButton.hidden = true;
      still.remove();
    }
    mount(this.element.appendChild(document.createElement("div")), {
      page: () => /** @type {Page} */ (this.#page),
      onPage: (listener) => {
        this.#listeners.add(listener);
        return () => this.#listeners.delete(listener);
      },
      send: (name, value) => this.send(name, value),
    });
  }
}
