// Projects an agent's waypoints onto its camera view.
import { appendElement } from "dom";
import { COLOURS } from "drawing";

// Returns each of `waypoints` as [forward, left] in the frame of the chunk's start pose.
export function integrateWaypoints(waypoints) {
  let [forward, left, yaw] = [0, 0, 0];
  return waypoints.map(([dx, dy, turn]) => {
    forward += Math.cos(yaw) * dx - Math.sin(yaw) * dy;
    left += Math.sin(yaw) * dx + Math.cos(yaw) * dy;
    yaw += turn;
    return [forward, left];
  });
}

// The floor under near waypoints is outside the image, so each marker is raised on a vertical line.
export function drawWaypoints(svg, waypoints, robot) {
  svg.replaceChildren();
  const [halfWidth, halfHeight] = [robot.hfov_deg, robot.vfov_deg].map((angle) => Math.tan((angle * Math.PI) / 360));
  for (const [forward, left] of integrateWaypoints(waypoints).reverse()) {
    if (forward < 0.05) continue;
    const cx = -left / forward / halfWidth;
    const [floorY, cy] = [1, 0.2].map((drop) => (drop * robot.camera_height_m) / forward / halfHeight);
    appendElement(svg, "path", { d: `M${cx},${floorY}V${cy}`, stroke: `${COLOURS.waypoint}aa`, "stroke-width": 0.012 });
    const r = Math.min(0.03 / forward + 0.015, 0.07);
    appendElement(svg, "circle", { cx, cy, r, fill: COLOURS.waypoint, stroke: COLOURS.text, "stroke-width": 0.01 });
  }
  // An in-place rotation moves no marker, so its angle is shown as text.
  const turn = Math.round((waypoints.reduce((sum, [, , yaw]) => sum + yaw, 0) * 180) / Math.PI);
  if (Math.abs(turn) >= 10) {
    const position = { transform: `translate(${turn > 0 ? -0.92 : 0.92} -0.78) scale(0.014)` };
    appendElement(svg, "text", { ...position, "text-anchor": turn > 0 ? "start" : "end" }, turn > 0 ? `← ${turn}°` : `${-turn}° →`);
  }
}
