// Reads the files that reports/embedded_files.py compresses into the page.
export function loadEmbeddedFile(name) {
  const binary = atob(document.querySelector(`script[data-file="${CSS.escape(name)}"]`).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}
