// Keeps the episode browser's state in the URL's fragment, as in #episode=a%2Fb&agent=c&t=1.5.
export const EMPTY_FILTERS = { filter_agent: "", tier: "", outcome: "", cause: "", search: "", replay: "" };
export const DEFAULT_STATE = {
  episode: "", agent: "", compare: "", t: "", setup: "1", stress: "", ...EMPTY_FILTERS, speed: "2", zoom: "", hide: [],
};
const REPLACE_INTERVAL_MS = 400; // browsers limit the rate of history updates

let pendingFragment, timerId;

export const isStateFragment = (fragment) => /^#(.*&)?\w+=/.test(fragment);

function parseState(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  const entries = Object.entries(DEFAULT_STATE).map(([key, value]) => [key, parameters.get(key) ?? value]);
  return { ...Object.fromEntries(entries), hide: parameters.getAll("hide") };
}

function formatFragment(state) {
  const entries = Object.entries(DEFAULT_STATE).flatMap(([key, defaultValue]) =>
    [state[key]].flat().filter((value) => value !== defaultValue).map((value) => [key, value]));
  return `#${new URLSearchParams(entries)}`.replaceAll("%2F", "/");
}

export const formatLink = (state) => new URL(formatFragment(state), location.href).href;

// Returns the state of the current history entry. A section link, such as #method, has none in its
// fragment, so its entry stores `currentState` for Reload and Back.
export function readState(currentState = DEFAULT_STATE) {
  pendingFragment = undefined;
  const fragment = isStateFragment(location.hash) ? location.hash : history.state ?? formatFragment(currentState);
  if (history.state === null) history.replaceState(fragment, "");
  return parseState(fragment);
}

function flushPendingFragment() {
  if (pendingFragment) history.replaceState(pendingFragment, "", pendingFragment);
  pendingFragment = undefined;
}

// Updates the current history entry, at most once per REPLACE_INTERVAL_MS.
export function replaceState(state) {
  pendingFragment = formatFragment(state);
  if (timerId) return;
  flushPendingFragment();
  timerId = setTimeout(() => {
    timerId = undefined;
    flushPendingFragment();
  }, REPLACE_INTERVAL_MS);
}

export function pushState(state) {
  flushPendingFragment();
  const fragment = formatFragment(state);
  if (fragment !== location.hash) history.pushState(fragment, "", fragment);
}

// Following a link creates an entry, so the current one must be up to date first.
document.addEventListener("click", ({ target }) => target.closest("a") && flushPendingFragment());
