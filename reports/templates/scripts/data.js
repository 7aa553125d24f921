// Decodes the episodes that reports/episode_browser.py packs.
import { getElement } from "dom";
import { loadEmbeddedFile } from "embedded_files";

const [indexBuffer, arrayBuffer] = await Promise.all(["browser-index", "browser-arrays"].map(loadEmbeddedFile));
const planes = new Uint8Array(arrayBuffer);
const TIME_TOLERANCE_S = 0.005; // half the resolution of a packed array

export const catalog = JSON.parse(new TextDecoder().decode(indexBuffer));
export const isFailure = (result) => result.outcome !== "success";

// Failures with a replay sort first, then successes with one.
const getSortRank = (result) => (result.replay ? Number(!isFailure(result)) : 2);
for (const setup of catalog.setups) {
  setup.floors = new Map(setup.floors);
  for (const episode of setup.episodes) {
    for (const result of episode.results) Object.assign(result, { episode, agent: setup.agents[result.agentIndex] });
    episode.results.sort((first, second) => first.agentIndex - second.agentIndex);
  }
  setup.results = setup.episodes.flatMap((episode) => episode.results);
  setup.results.sort((first, second) => getSortRank(first) - getSortRank(second));
}

// Returns one Float64Array per column.
export function decodeColumns([offset, rowCount, columnCount]) {
  const planeSize = planes.length / 4;
  return Array.from({ length: columnCount }, (_, column) => {
    let sum = 0;
    return Float64Array.from({ length: rowCount }, (_, row) => {
      const index = offset + column * rowCount + row;
      sum += planes[index] | (planes[index + planeSize] << 8) | (planes[index + 2 * planeSize] << 16) | (planes[index + 3 * planeSize] << 24);
      return sum === catalog.nanSentinel ? NaN : sum / 100;
    });
  });
}

export const loadImages = (id) => (id ? JSON.parse(getElement(`images-${id}`).textContent) : undefined);

// Returns `result` with its time series and its camera frames.
export function decodeTrack(result) {
  const [x, y, z, yaw, timesS, distance, value] = decodeColumns(result.track);
  const { frames = loadImages(result.lastViews) ?? [], goal, animation } = loadImages(result.replay) ?? {};
  // A success stores no goal image, but another agent's failure in the same episode does. On a
  // route, that image is the agent's own last subgoal.
  const goalSource = result.route ? result : result.episode.results.find((other) => other.goalImage && other.stress === result.stress);
  const goalImage = goal || loadImages(goalSource?.goalImage);
  const goalCaption = result.route && !goal ? "Last subgoal" : "Goal image";
  return { ...result, x, y, z, yaw, timesS, distance, value, endS: timesS.at(-1), frames, goalImage, goalCaption, animation };
}

// Returns the index of the pose that `track` has at `timeS`.
export const findPoseIndex = (track, timeS) => Math.max(track.timesS.findLastIndex((poseS) => poseS <= timeS + TIME_TOLERANCE_S), 0);

// Returns the latest frame at `timeS` that has an image under `key`, if any.
export const findFrame = (track, timeS, key = "view") =>
  track.frames.findLast((frame) => frame[key] && frame.timeS <= timeS + TIME_TOLERANCE_S);

// Returns how far the pose at `timeS` is ahead of `frame`.
export function computeLagS(track, frame, timeS) {
  const lagS = track.timesS[findPoseIndex(track, timeS)] - frame.timeS;
  return lagS > 2 * TIME_TOLERANCE_S ? lagS : 0;
}
