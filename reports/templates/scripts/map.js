// A top-down map of one episode, in metres, with -Z up the page so that a left turn bends left.
import { computeLagS, decodeColumns, findFrame, findPoseIndex } from "data";
import { appendElement, setAttributes } from "dom";
import { COLOURS, findMax, findMin, formatPoints, getStrokeAttributes } from "drawing";
import { integrateWaypoints } from "waypoints";

const SIZE_PX = 360;
const ZOOMED_SIZE_M = 4;
const STOREY_MARGIN_M = 0.3;
const OBSTACLE_STOREY_M = 1;
const CONTACT_COLOUR = "#d0021b";

const formatTransform = (x, z, yaw) => `translate(${x} ${z}) rotate(${(-yaw * 180) / Math.PI})`;

// Draws the paths of `tracks` and a robot for each of `shownTracks`, and returns a callback that
// moves the robots to a time. With `isZoomed`, the map follows the first of `shownTracks`.
export function drawMap(svg, { setup, tracks, shownTracks, isZoomed }) {
  const [primary] = shownTracks;
  const { episode } = primary;
  // In a route episode, the shortest path would be a forbidden shortcut.
  const reference = decodeColumns(primary.route ?? episode.shortestPath);
  const [xs, ys, zs] = ["x", "y", "z"].map((axis, index) =>
    [...reference[index], ...[...tracks, ...shownTracks].flatMap((track) => [...track[axis]]), ...episode.goal.slice(index, index + 1)]);
  const extentM = Math.max(findMax(xs) - findMin(xs), findMax(zs) - findMin(zs), 2);
  const sizeM = isZoomed ? ZOOMED_SIZE_M : extentM + 2 * setup.radiusM + 1;
  const pixelM = sizeM / SIZE_PX;
  const canvas = { svg, pixelM, robot: setup.robot, outline: { stroke: COLOURS.text, "stroke-width": pixelM, fill: "none" } };
  const floor = setup.floors.get(episode.scene);

  svg.replaceChildren();
  const background = appendElement(svg, "rect", { width: sizeM, height: sizeM, fill: floor ? "#c5ccd6" : "#f4f6f9" });
  if (floor) drawFloor(canvas, floor, findMin(ys) - STOREY_MARGIN_M, findMax(ys) + STOREY_MARGIN_M);
  appendElement(svg, "polyline", { points: formatPoints(reference[0], reference[2]), ...canvas.outline, class: "reference" });
  if (primary.route) drawRouteNodes(canvas, reference);
  if (episode.goal.length) drawGoal(canvas, episode.goal, setup.radiusM);
  const orderedTracks = tracks.toSorted((first, second) => shownTracks.includes(first) - shownTracks.includes(second));
  const pathUpdates = orderedTracks.map((track) => drawPath(canvas, track, shownTracks.includes(track)));
  drawLabel(canvas, primary.x[0], primary.z[0] + setup.robot.radius_m + 14 * pixelM, "start");
  const updates = [
    ...pathUpdates,
    // People react to the robot, so each track has its own. A second set would double their number.
    ...(primary.obstacles ? [drawObstacles(canvas, primary)] : []),
    ...shownTracks.filter((track) => track.subgoalIndices).map((track) => drawSubgoal(canvas, track)),
    ...shownTracks.toReversed().map((track) => drawRobot(canvas, track)),
  ];
  for (const track of orderedTracks.filter((track) => track.contact)) drawContact(canvas, track, shownTracks.includes(track));
  const scaleBar = drawScaleBar(canvas, sizeM);

  return (timeS) => {
    const index = findPoseIndex(primary, timeS);
    const centre = isZoomed ? [primary.x[index], primary.z[index]] : [xs, zs].map((values) => (findMin(values) + findMax(values)) / 2);
    const [x, y] = centre.map((coordinate) => coordinate - sizeM / 2);
    svg.setAttribute("viewBox", `${x} ${y} ${sizeM} ${sizeM}`);
    setAttributes(background, { x, y });
    scaleBar.setAttribute("transform", `translate(${x + 20 * pixelM} ${y + sizeM - 12 * pixelM})`);
    for (const update of updates) update(timeS);
  };
}

function drawLabel({ svg, pixelM }, x, y, text, fill = COLOURS.text) {
  const halo = { stroke: "#fff", "stroke-width": 2.5, "stroke-linejoin": "round", "paint-order": "stroke" };
  const transform = `translate(${x} ${y}) scale(${pixelM})`;
  appendElement(svg, "text", { transform, "text-anchor": "middle", "font-size": 12, fill, ...halo }, text);
}

function drawFloor({ svg, pixelM, robot }, { corners, cornerCount }, lowM, highM) {
  const columns = decodeColumns(corners);
  let d = "";
  for (let start = 0; start < columns[0].length; start += cornerCount) {
    const [x, y, z] = columns.map((column) => column.subarray(start, start + cornerCount));
    if (findMax(y) > lowM && findMin(y) < highM) d += `M${formatPoints(x, z)}Z`;
  }
  // Dilated by the robot's radius, the navmesh covers the floor up to walls and furniture.
  appendElement(svg, "path", { d, fill: "none", stroke: "#edf0f4", "stroke-width": 2 * robot.radius_m, "stroke-linejoin": "round" });
  appendElement(svg, "path", { d, fill: "#fff", stroke: "#fff", "stroke-width": pixelM, "stroke-linejoin": "round" });
}

function drawGoal(canvas, [cx, , cy], radiusM) {
  appendElement(canvas.svg, "circle", { cx, cy, r: radiusM, ...canvas.outline, fill: COLOURS.success });
  appendElement(canvas.svg, "circle", { cx, cy, r: 3 * canvas.pixelM, fill: COLOURS.text });
  drawLabel(canvas, cx, cy - 8 * canvas.pixelM, "goal");
}

function drawRouteNodes({ svg, pixelM }, [x, , z]) {
  x.forEach((cx, index) => appendElement(svg, "circle", { cx, cy: z[index], r: 1.5 * pixelM, fill: COLOURS.text, class: "node" }));
}

// A ring on the route node that the agent drives to. Returns a callback that moves it to a time.
function drawSubgoal({ svg, pixelM }, track) {
  const [[x, , z], [nodeIndices]] = [track.route, track.subgoalIndices].map(decodeColumns);
  const ring = appendElement(svg, "circle", { class: "subgoal", r: 6 * pixelM, fill: "none", stroke: track.agent.colour, "stroke-width": 2 * pixelM });
  return (timeS) => {
    const nodeIndex = nodeIndices.subarray(0, findPoseIndex(track, timeS) + 1).findLast(Number.isFinite);
    setAttributes(ring, nodeIndex in x ? { cx: x[nodeIndex], cy: z[nodeIndex], visibility: "visible" } : { visibility: "hidden" });
  };
}

// Returns a callback that draws the part driven by a time over the faint, complete path.
function drawPath(canvas, track, isShown) {
  const { x, z, agent } = track;
  const stroke = getStrokeAttributes(agent, (isShown ? 2.5 : 1.5) * canvas.pixelM);
  appendElement(canvas.svg, "polyline", { points: formatPoints(x, z), ...stroke, opacity: 0.4, class: "path", "data-agent": agent.name });
  const drivenPart = appendElement(canvas.svg, "polyline", stroke);
  drawLabel(canvas, x.at(-1), z.at(-1) + 4 * canvas.pixelM, agent.glyph, agent.colour);
  return (timeS) => drivenPart.setAttribute("points", formatPoints(x.subarray(0, findPoseIndex(track, timeS) + 1), z));
}

function drawContact(canvas, { contact: [x, z], z: pathZ }, isShown) {
  const { svg, pixelM } = canvas;
  const marker = appendElement(svg, "g", { class: "contact", transform: `translate(${x} ${z})`, "stroke-linecap": "round" });
  const armM = (isShown ? 4.5 : 3) * pixelM;
  const d = `M${-armM},${-armM}L${armM},${armM}M${-armM},${armM}L${armM},${-armM}`;
  appendElement(marker, "path", { d, stroke: "#fff", "stroke-width": armM });
  appendElement(marker, "path", { d, stroke: CONTACT_COLOUR, "stroke-width": armM / 2 });
  // The label is on the side of the marker that faces away from the robot.
  if (isShown) drawLabel(canvas, x, z + (z > pathZ.at(-1) ? 18 : -10) * pixelM, "contact", CONTACT_COLOUR);
}

function drawScaleBar(canvas, sizeM) {
  const lengthM = sizeM > 25 ? 5 : 1;
  const group = appendElement(canvas.svg, "g");
  appendElement(group, "path", { d: `M0,0h${lengthM}`, ...canvas.outline, "stroke-width": 2 * canvas.pixelM });
  drawLabel({ ...canvas, svg: group }, lengthM / 2, -5 * canvas.pixelM, `${lengthM} m`);
  return group;
}

// People and moved furniture, as rounded rectangles. Returns a callback that moves them to a time.
function drawObstacles({ svg, pixelM }, track) {
  const columns = decodeColumns(track.obstacles.poses);
  const style = { class: "obstacle", fill: "#8c6d31", "fill-opacity": 0.75, stroke: track.agent.colour, "stroke-width": pixelM };
  const elements = track.obstacles.shapes.map(([halfWidthM, halfDepthM, rx]) => {
    const [x, y] = [-halfWidthM - rx, -halfDepthM - rx];
    return appendElement(svg, "rect", { x, y, width: -2 * x, height: -2 * y, rx, ...style });
  });
  return (timeS) => {
    const poseIndex = findPoseIndex(track, timeS);
    elements.forEach((element, index) => {
      const [x, y, z, yaw] = columns.slice(4 * index, 4 * index + 4).map((column) => column[Math.min(poseIndex, column.length - 1)]);
      const isOnStorey = Math.abs(y - track.y[poseIndex]) <= OBSTACLE_STOREY_M;
      setAttributes(element, { transform: formatTransform(x, z, yaw), visibility: isOnStorey ? "visible" : "hidden" });
    });
  };
}

// The robot's outline, heading, field of view and waypoints. Returns a callback that moves them to a time.
function drawRobot({ svg, pixelM, robot, outline }, track) {
  const { colour, name } = track.agent;
  const plan = appendElement(svg, "g", { fill: COLOURS.waypoint, stroke: COLOURS.text, "stroke-width": pixelM / 2 });
  const body = appendElement(svg, "g", { class: "robot", "data-agent": name });
  const r = robot.radius_m;
  const [reachM, halfAngle] = [r + 38 * pixelM, ((track.hfovDeg ?? robot.hfov_deg) * Math.PI) / 360];
  const [edgeX, edgeY] = [reachM * Math.sin(halfAngle), -reachM * Math.cos(halfAngle)];
  const sector = `M0,0L${-edgeX},${edgeY}A${reachM},${reachM} 0 0 1 ${edgeX},${edgeY}Z`;
  appendElement(body, "path", { d: sector, fill: colour, "fill-opacity": 0.2, class: "field-of-view" });
  appendElement(body, "circle", { r, ...outline, stroke: colour, "stroke-width": 1.5 * pixelM, fill: "#fff", "fill-opacity": 0.8 });
  const arrowM = Math.max(0.8 * r, 10 * pixelM);
  const arrow = `M0,${-arrowM}L${0.65 * arrowM},${0.7 * arrowM}L0,${0.3 * arrowM}L${-0.65 * arrowM},${0.7 * arrowM}Z`;
  appendElement(body, "path", { d: arrow, ...outline, fill: colour, "stroke-linejoin": "round" });

  return (timeS) => {
    const index = findPoseIndex(track, timeS);
    body.setAttribute("transform", formatTransform(track.x[index], track.z[index], track.yaw[index]));
    plan.replaceChildren();
    const frame = findFrame(track, timeS);
    if (!frame) return;
    plan.setAttribute("transform", formatTransform(frame.pose[0], frame.pose[2], frame.pose[3]));
    if (computeLagS(track, frame, timeS)) {
      const dashes = { "stroke-dasharray": 2 * pixelM, class: "view-pose" };
      appendElement(plan, "circle", { r, ...outline, stroke: colour, ...dashes });
    }
    for (const [forward, left] of integrateWaypoints(frame.waypoints ?? [])) {
      appendElement(plan, "circle", { cx: -left, cy: -forward, r: 2.5 * pixelM });
    }
  };
}
