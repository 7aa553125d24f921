// Colours and SVG helpers for the map and the charts. Styles are attributes, so exports keep them.
export const COLOURS = { text: "#1c2430", muted: "#566170", grid: "#dfe4ea", success: "#44aa9926", waypoint: "#ffd400" };

export const formatPoints = (xs, ys) => Array.from(xs, (x, index) => `${x.toFixed(2)},${ys[index].toFixed(2)}`).join(" ");
export const findMin = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
export const findMax = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

export function getStrokeAttributes({ colour, dashes }, width) {
  const dashArray = dashes.map((length) => length * width).join(" ") || "none";
  return { fill: "none", stroke: colour, "stroke-width": width, "stroke-dasharray": dashArray, "stroke-linejoin": "round" };
}
