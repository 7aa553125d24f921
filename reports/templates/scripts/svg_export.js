// Saves a map or chart of the episode browser as a standalone SVG file.
import { appendElement, setAttributes } from "dom";
import { saveFile } from "downloads";

const WIDTH_PX = 360;
const LINE_HEIGHT_PX = 16;

// The file has `title` above `svg`, and a legend of `agents` below it.
export function saveSvg(svg, fileStem, title, agents) {
  const root = document.createElementNS(svg.namespaceURI, "svg");
  const { width, height } = svg.viewBox.baseVal;
  const [top, drawingHeight] = [1.5 * LINE_HEIGHT_PX, (WIDTH_PX * height) / width];
  const totalHeight = top + drawingHeight + (agents.length + 0.5) * LINE_HEIGHT_PX;
  setAttributes(root, { viewBox: `0 0 ${WIDTH_PX} ${totalHeight}`, "font-family": "sans-serif", "font-size": 12 });
  appendElement(root, "text", { y: LINE_HEIGHT_PX }, title);
  setAttributes(root.appendChild(svg.cloneNode(true)), { y: top, width: WIDTH_PX, height: drawingHeight });
  agents.forEach((agent, index) => {
    const y = top + drawingHeight + (index + 1) * LINE_HEIGHT_PX;
    appendElement(root, "text", { y, fill: agent.colour }, `${agent.glyph} ${agent.title}`);
  });
  // XML cannot represent control characters, which a name may contain.
  const markup = new XMLSerializer().serializeToString(root).replaceAll(/\p{Cc}/gu, " ");
  saveFile(`${fileStem.replaceAll(/[^\w@]+/g, "-").slice(-150)}.svg`, markup);
}
