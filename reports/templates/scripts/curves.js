// A chart of one quantity over time, with a legend that names each curve and its value at the cursor.
import { findPoseIndex } from "data";
import { appendAgentLabel, appendElement, setAttributes } from "dom";
import { COLOURS, findMax, findMin, formatPoints, getStrokeAttributes } from "drawing";

const PLOT = { left: 28, right: 292, top: 8, bottom: 84 }; // in a view box of 300 by 102

const hasValues = (track, field) => track[field].some(Number.isFinite);

// Draws `field` of `tracks` from 0 to `endS` in `figure`, and returns a callback that moves the
// cursor. Values under `threshold` are shaded. `onSeek` receives the time of a click.
export function drawCurves(figure, { field, unit = "", tracks, shownTracks, endS, threshold, onSeek }) {
  const [svg, legend] = ["svg", ".legend"].map((selector) => figure.querySelector(selector));
  svg.replaceChildren();
  legend.replaceChildren();
  const series = tracks.filter((track) => hasValues(track, field)).map((track) => ({
    track,
    indices: [...track.timesS.keys()].filter((index) => track.timesS[index] <= endS && Number.isFinite(track[field][index])),
  }));
  const values = series.flatMap(({ track, indices }) => indices.map((index) => track[field][index]));
  const [low, high] = [Math.min(Math.floor(findMin(values)), 0), Math.max(Math.ceil(findMax(values)), 1)];
  const { left, right, top, bottom } = PLOT;
  const toX = (timeS) => left + ((right - left) * timeS) / (endS || 1);
  const toY = (value) => bottom - ((bottom - top) * (value - low)) / (high - low);
  const drawLabel = (x, y, anchor, text) =>
    appendElement(svg, "text", { x, y, "text-anchor": anchor, "font-size": 11, fill: COLOURS.muted }, text);

  for (const value of [low, (low + high) / 2, high]) {
    appendElement(svg, "path", { d: `M${left},${toY(value)}H${right}`, stroke: COLOURS.grid });
    drawLabel(left - 4, toY(value) + 4, "end", value);
  }
  if (threshold) {
    const y = toY(Math.min(threshold, high));
    appendElement(svg, "rect", { x: left, y, width: right - left, height: toY(0) - y, fill: COLOURS.success });
  }
  drawLabel(left, bottom + 14, "start", "0");
  drawLabel(right, bottom + 14, "end", `${+endS.toFixed(1)} s`);
  const cursor = appendElement(svg, "path", { stroke: COLOURS.muted });
  for (const entry of series) {
    const { track, indices } = entry;
    const points = formatPoints(indices.map((index) => toX(track.timesS[index])), indices.map((index) => toY(track[field][index])));
    const width = shownTracks.includes(track) ? 2.2 : 1;
    appendElement(svg, "polyline", { points, "data-agent": track.agent.name, ...getStrokeAttributes(track.agent, width) });
    entry.marker = appendElement(svg, "circle", { r: width + 1, fill: track.agent.colour });
  }
  const readouts = new Map(tracks.map((track) => {
    const item = appendElement(legend, "li");
    appendAgentLabel(item, track.agent);
    return [track, appendElement(item, "b", {}, "gives none")];
  }));
  figure.classList.toggle("empty", !series.length);
  svg.onclick = ({ clientX, clientY }) => {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    onSeek(((x - left) / (right - left)) * endS);
  };

  return (timeS) => {
    cursor.setAttribute("d", `M${toX(timeS)},${top}V${bottom}`);
    for (const { track, indices, marker } of series) {
      // The final pose has no decision, nor has a step during inference, so the latest value holds.
      const poseIndex = findPoseIndex(track, timeS);
      const index = indices.findLast((candidate) => candidate <= poseIndex);
      const value = track[field][index];
      readouts.get(track).textContent = index === undefined ? "none yet" : `${value.toFixed(2)} ${unit}`.trim();
      marker.setAttribute("visibility", index === undefined ? "hidden" : "visible");
      if (index !== undefined) setAttributes(marker, { cx: toX(track.timesS[index]), cy: toY(value) });
    }
  };
}
