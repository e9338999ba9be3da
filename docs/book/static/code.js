// The box in which the reader writes Python. Tab is left alone, so that it still leaves the box.

const STORED = `bubblelab:${location.pathname}`;

/**
 * @param {HTMLTextAreaElement} box
 * @param {() => void} run
 */
export function codeBox(box, run) {
  keep(box);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) run();
    else newLine(box);
  });
}

/**
 * Keep the text for as long as the tab is open, through reloads and visits to other pages.
 * @param {HTMLTextAreaElement} box
 */
function keep(box) {
  try {
    box.value = sessionStorage.getItem(STORED) ?? box.value;
    box.addEventListener("input", () => sessionStorage.setItem(STORED, box.value));
  } catch {
    // A browser may forbid storage. The box works without it.
  }
}

/**
 * Begin a line as deep as the one before, or deeper after a colon.
 * @param {HTMLTextAreaElement} box
 */
function newLine(box) {
  const line = box.value.slice(0, box.selectionStart).split("\n").at(-1) ?? "";
  const depth = line.length - line.trimStart().length + (line.trimEnd().endsWith(":") ? 4 : 0);
  // Unlike setRangeText, this keeps the browser's undo.
  document.execCommand("insertText", false, "\n" + " ".repeat(depth));
}
