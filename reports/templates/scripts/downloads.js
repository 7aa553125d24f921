// Saves an embedded file when a button with `data-download` is pressed.
import { loadEmbeddedFile } from "embedded_files";

const REVOKE_DELAY_MS = 60_000;

export function saveFile(name, content) {
  // With this type, browsers save a PDF or SVG file instead of navigating to it.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), REVOKE_DELAY_MS);
}

document.addEventListener("click", async ({ target }) => {
  const name = target.closest("[data-download]")?.dataset.download;
  if (name) saveFile(name, await loadEmbeddedFile(name));
});
