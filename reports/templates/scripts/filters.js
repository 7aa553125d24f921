// Filters results. Each option shows how many results it would match, given the other filters.
import { catalog, isFailure } from "data";
import { getElement, setOptions } from "dom";
import { formatCount, formatOutcome } from "format";

const GOAL_OPTIONS = [["goal_unseen", "goal never seen"], ["goal_seen", "goal seen"]];

// By state key. `getValues` returns the values of the options that match a result.
const FILTERS = {
  stress: {
    listOptions: (setup) => [["", "none"], ...setup.stressConditions],
    getValues: (result) => [result.stress ?? ""],
  },
  filter_agent: {
    listOptions: (setup) => [["", "all"], ...setup.agents.map(({ name }) => [name, name])],
    getValues: (result) => ["", result.agent.name],
  },
  tier: {
    listOptions: (setup) => [["", "all"], ...setup.tiers.map((tier) => [tier, tier])],
    getValues: (result) => ["", result.episode.tier],
  },
  outcome: {
    listOptions: (setup) => [["", "all"], ["failure", "any failure"], ...setup.outcomes.map((name) => [name, formatOutcome(name)])],
    getValues: (result) => ["", result.outcome, isFailure(result) && "failure"],
  },
  cause: {
    listOptions: (setup) => [
      ["", "all"],
      ...setup.obstacles.map((key) => [key, `obstacle: ${catalog.obstacles[key].label}`]),
      ...(setup.hasGoalSeen ? GOAL_OPTIONS : []),
    ],
    getValues: (result) => ["", result.obstacle, isFailure(result) && GOAL_OPTIONS[result.goalSeen]?.[0]],
  },
  replay: {
    listOptions: () => [["", "all"], ["full", "full replay"], ["last", "last views only"]],
    getValues: (result) => ["", result.replay ? "full" : result.lastViews && "last"],
  },
};
const getSelect = (key) => getElement(`filter-${key.replace("filter_", "")}`);

// Shows the filters of `state` with their counts, and returns the matching results of `setup`.
export function applyFilters(setup, state) {
  const searchText = state.search.trim().toLowerCase();
  const filters = Object.entries(FILTERS).map(([key, filter]) => ({ key, ...filter, counts: new Map() }));
  const matches = setup.results.filter((result) => {
    if (!result.episode.id.toLowerCase().includes(searchText)) return false;
    const rejecting = filters.filter(({ key, getValues }) => !getValues(result).includes(state[key]));
    for (const { counts, getValues } of [filters, rejecting][rejecting.length] ?? []) {
      for (const value of getValues(result)) counts.set(value, (counts.get(value) ?? 0) + 1);
    }
    return !rejecting.length;
  });
  for (const { key, listOptions, counts } of filters) {
    // A link from another report may hold a value that this one lacks.
    const labels = new Map(listOptions(setup));
    if (!labels.has(state[key])) labels.set(state[key], state[key]);
    const options = [...labels].map(([value, label]) => [value, `${label} (${formatCount(counts.get(value) ?? 0)})`]);
    setOptions(getSelect(key), options, state[key]);
    getSelect(key).closest("label").hidden = options.length < 2;
  }
  getElement("search").value = state.search;
  return matches;
}

// Calls `onChange` with the changed state key and its value.
export function bindFilters(onChange) {
  for (const key of Object.keys(FILTERS)) getSelect(key).onchange = ({ target }) => onChange({ [key]: target.value });
}
