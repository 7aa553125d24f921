// The selected episode: one or two agents' panels, the map and the charts.
import { appendAgentPanel } from "agent_panel";
import { drawCurves } from "curves";
import { appendAgentLabel, appendElement, getElement, setOptions } from "dom";
import { formatOutcome } from "format";
import { drawMap } from "map";
import { saveSvg } from "svg_export";

function showHeader(setup, state, tracks, shownTracks) {
  const { episode } = tracks[0];
  const stress = new Map(setup.stressConditions).get(state.stress);
  const definition = new Map(setup.tierDefinitions).get(episode.tier);
  getElement("name").textContent = episode.id;
  getElement("about").textContent = [
    stress && `Under stress: ${stress}.`,
    `The ${tracks[0].route ? "route" : "shortest path"} is ${episode.geodesicM.toFixed(1)} m.`,
    `Tier ${episode.tier}${definition ? `: ${definition}` : "."}`,
  ].filter(Boolean).join(" ");
  const options = tracks.map(({ agent, outcome }) => [agent.name, `${agent.name}: ${formatOutcome(outcome)}`]);
  setOptions(getElement("agent"), options, shownTracks[0].agent.name);
  setOptions(getElement("compare"), [["", "no agent"], ...options], shownTracks[1]?.agent.name ?? "");
  getElement("agent-selects").hidden = tracks.length < 2;
}

function showPathToggles(tracks, hiddenAgents) {
  const focusedName = getElement("paths").querySelector(":focus")?.value;
  getElement("paths").replaceChildren();
  for (const { agent } of tracks) {
    const label = appendElement(getElement("paths"), "label");
    const checkbox = appendElement(label, "input", { type: "checkbox", value: agent.name });
    checkbox.checked = !hiddenAgents.includes(agent.name);
    appendAgentLabel(label, agent);
    if (agent.name === focusedName) checkbox.focus({ preventScroll: true });
  }
}

// Shows `tracks`, which are every agent's in one episode, with a panel for each of `shownTracks`.
// Returns a callback that moves all of it to a time.
export function showEpisode({ setup, state, tracks, shownTracks, endS, onSeek }) {
  const { episode } = tracks[0];
  const visibleTracks = tracks.filter(({ agent }) => !state.hide.includes(agent.name));
  const isSimulated = episode.goal.length > 0; // a real robot has only odometry
  showHeader(setup, state, tracks, shownTracks);
  showPathToggles(tracks, state.hide);
  getElement("zoom").checked = Boolean(state.zoom);
  getElement("map-key").hidden = !isSimulated;
  getElement("shortest-key").hidden = !isSimulated || Boolean(tracks[0].route);
  getElement("route-key").hidden = !tracks[0].route;
  getElement("odometry-key").hidden = isSimulated;
  getElement("contact-key").hidden = !visibleTracks.some((track) => track.contact);
  getElement("obstacle-key").hidden = !shownTracks[0].obstacles;
  getElement("distance").hidden = !isSimulated;
  getElement("value").hidden = !tracks.some((track) => track.value.some(Number.isFinite));
  getElement("panels").replaceChildren();
  getElement("panels").classList.toggle("compared", shownTracks.length > 1);

  // Values have no common scale, so that chart is limited to the agents that have a panel.
  const distanceTracks = tracks.filter((track) => visibleTracks.includes(track) || shownTracks.includes(track));
  for (const [id, plottedTracks] of [["map", visibleTracks], ["distance", distanceTracks], ["value", shownTracks]]) {
    const figure = getElement(id);
    const title = `${figure.querySelector(".chart-title").textContent}: ${episode.id}`;
    figure.querySelector(".downloads button").onclick = () =>
      saveSvg(figure.querySelector("svg"), `${episode.id}-${id}`, title, plottedTracks.map((track) => track.agent));
  }
  const chart = { shownTracks, endS, onSeek };
  const updates = [
    ...shownTracks.map((track) => appendAgentPanel(getElement("panels"), track, setup.robot, onSeek)),
    drawMap(getElement("map").querySelector("svg"), { setup, tracks: visibleTracks, shownTracks, isZoomed: Boolean(state.zoom) }),
    drawCurves(getElement("distance"), { ...chart, field: "distance", unit: "m", tracks: distanceTracks, threshold: setup.radiusM }),
    drawCurves(getElement("value"), { ...chart, field: "value", tracks: shownTracks }),
  ];
  return (timeS) => updates.forEach((update) => update(timeS));
}
