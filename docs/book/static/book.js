// Every page loads this. It is no module, since a page opened from a file cannot load one and must say so.

if (location.protocol === "file:") {
  for (const status of document.querySelectorAll(".book-status")) {
    status.textContent =
      "A browser cannot start Python in a page opened from a file. " +
      "In the site's folder, run “python3 -m http.server”, then open http://localhost:8000.";
  }
} else if (document.querySelector(".book-live")) {
  import("./pictures.js");
}

// Sphinx marks the captions of the contents as headings, but gives them no level.
for (const caption of document.querySelectorAll(".caption[role=heading]")) caption.ariaLevel = "2";

/** What scrolls sideways, as code does on a phone, must be within reach of the keys. */
function markScrollers() {
  for (const box of document.querySelectorAll("article :is(pre, .table-wrapper, div.math)")) {
    if (box.scrollWidth > box.clientWidth) box.setAttribute("tabindex", "0");
    else box.removeAttribute("tabindex");
  }
}

const article = document.querySelector("article");
if (article) new ResizeObserver(markScrollers).observe(article);
