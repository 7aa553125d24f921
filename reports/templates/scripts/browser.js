// The episode browser's controller. Every control changes `state`, which the URL mirrors.
import { catalog, decodeTrack, isFailure } from "data";
import { getElement, setOptionalText } from "dom";
import { showEpisode } from "episode_view";
import { applyFilters, bindFilters } from "filters";
import { formatCount } from "format";
import { Player } from "player";
import { ResultList } from "result_list";
import { DEFAULT_STATE, EMPTY_FILTERS, formatLink, isStateFragment, pushState, readState, replaceState } from "url_state";

const NO_SELECTION = { episode: "", agent: "", t: "" };

let state = readState();
let selectedResult, showTime;
const player = new Player((timeS) => {
  showTime(timeS);
  state.t = `${+timeS.toFixed(2)}`;
  replaceState(state);
});
const list = new ResultList((result, isKeyRepeat) => {
  const selection = { episode: result.episode.id, agent: result.agent.name, t: "" };
  updateState({ ...selection, compare: getComparedAgent(selection.agent) }, isKeyRepeat ? replaceState : pushState);
});

// Selecting the compared agent swaps the two.
const getComparedAgent = (agent) => (agent === state.compare ? state.agent : state.compare);

function updateState(changes, saveState = pushState) {
  state = { ...state, ...changes };
  renderState();
  saveState(state);
}

// Returns the result that `state` names, or the first of `matches` if it names no episode.
function findSelectedResult(setup, matches) {
  if (!state.episode) return matches[0];
  return setup.results.find(({ episode, agent, stress = "" }) =>
    episode.id === state.episode && stress === state.stress && [agent.name, ""].includes(state.agent));
}

function renderState() {
  const setup = catalog.setups[state.setup - 1] ?? catalog.setups[0];
  const matches = applyFilters(setup, state);
  const result = findSelectedResult(setup, matches);
  const totalCount = setup.results.filter(({ stress = "" }) => stress === state.stress).length;
  const sampleText = setup.isSampled ? `, from an even sample of ${formatCount(setup.episodes.length)} episodes` : "";
  getElement("setup").selectedIndex = catalog.setups.indexOf(setup);
  getElement("count").textContent = `${formatCount(matches.length)} of ${formatCount(totalCount)} results${sampleText}`;
  getElement("empty").hidden = matches.length > 0 || !setup.results.length;
  getElement("detail").hidden = !result;
  getElement("copy-status").hidden = true;
  const linkText = `${state.agent && `${state.agent} in `}the episode ${state.episode}`;
  setOptionalText(getElement("link-error"), state.episode && !result ? `The link names ${linkText}, which this page does not list. Choose a result below.` : "");
  list.showResults(matches, result);
  if (result !== selectedResult) player.pausePlayback();
  selectedResult = result;
  if (result) renderResult(setup, result);
}

function renderResult(setup, result) {
  Object.assign(state, { episode: result.episode.id, agent: result.agent.name });
  if (![...getElement("speed").options].some(({ value }) => value === state.speed)) state.speed = DEFAULT_STATE.speed;
  getElement("speed").value = state.speed;
  const tracks = result.episode.results.filter(({ stress }) => stress === result.stress).map(decodeTrack);
  const shownTracks = [...new Set([state.agent, state.compare])].flatMap((name) => tracks.filter(({ agent }) => agent.name === name));
  // A failure opens at its end, where the cause is.
  const timeS = parseFloat(state.t);
  player.loadTracks(shownTracks, Number.isNaN(timeS) ? Number(isFailure(result)) * shownTracks[0].endS : timeS);
  showTime = showEpisode({ setup, state, tracks, shownTracks, endS: player.endS, onSeek: (targetS) => player.seekTo(targetS) });
  showTime(player.timeS);
}

function changeSearch({ target: { value } }) {
  // A link holds the path of its sender's copy of the page, so only its fragment applies here.
  const fragment = value.slice(value.indexOf("#")).trim();
  if (isStateFragment(fragment) && fragment.includes("episode=")) {
    getElement("search").value = state.search;
    location.hash = fragment;
  } else {
    updateState({ search: value, ...NO_SELECTION }, state.search ? replaceState : pushState);
  }
}

async function copyLink() {
  const link = formatLink(state);
  let status = "Copied. To open it in another copy of this file, paste it into the Episode box.";
  try {
    await navigator.clipboard.writeText(link);
  } catch {
    status = `The browser denied clipboard access. Copy this link: ${link}`;
  }
  setOptionalText(getElement("copy-status"), status);
}

function focusPlayer() {
  const hasResult = !getElement("detail").hidden;
  getElement(hasResult ? "play" : "search").focus({ preventScroll: true });
  getElement(hasResult ? "detail" : "episodes").scrollIntoView();
}

// A link to an episode scrolls to the player, and a link to a filter scrolls to the list.
function scrollToLinkTarget(fragment) {
  if (!isStateFragment(fragment)) return;
  if (new URLSearchParams(fragment.slice(1)).has("episode")) focusPlayer();
  else getElement("episodes").scrollIntoView();
}

bindFilters((changes) => updateState({ ...changes, ...NO_SELECTION }));
getElement("search").oninput = changeSearch;
getElement("setup").onchange = ({ target }) => updateState({ ...DEFAULT_STATE, speed: state.speed, setup: target.value });
getElement("reset").onclick = () => {
  updateState({ ...EMPTY_FILTERS, ...NO_SELECTION, stress: "" });
  getElement("list").focus();
};
getElement("agent").onchange = ({ target }) => updateState({ agent: target.value, compare: getComparedAgent(target.value) });
getElement("compare").onchange = ({ target }) => {
  const isSwap = target.value === state.agent;
  updateState(isSwap && state.compare ? { agent: state.compare, compare: state.agent } : { compare: isSwap ? "" : target.value });
};
getElement("paths").onchange = ({ target: { value, checked } }) =>
  updateState({ hide: checked ? state.hide.filter((name) => name !== value) : [...state.hide, value] }, replaceState);
getElement("zoom").onchange = ({ target }) => updateState({ zoom: target.checked ? "1" : "" }, replaceState);
getElement("speed").onchange = ({ target }) => replaceState(Object.assign(state, { speed: target.value }));
getElement("copy-link").onclick = copyLink;
getElement("skip-link").onclick = focusPlayer;
addEventListener("popstate", () => {
  const isNewLink = history.state === null; // the entries that this page has shown have a state
  state = readState(state);
  renderState();
  if (isNewLink) scrollToLinkTarget(location.hash);
});

getElement("browser").hidden = getElement("skip-link").hidden = false;
renderState();
scrollToLinkTarget(location.hash);
