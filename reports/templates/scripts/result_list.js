// A list box of results with one tab stop. Only the rows in view are in the DOM.
import { catalog } from "data";
import { appendAgentLabel, appendElement, getElement } from "dom";
import { formatOutcome } from "format";

const ROW_HEIGHT_REM = 3.1;
const RENDERED_ROW_COUNT = 30;
const OVERSCAN_ROW_COUNT = 5;
const KEY_OFFSETS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

export function appendOutcomeLabel(parent, result) {
  const cause = result.obstacle ? `, ${catalog.obstacles[result.obstacle].label}` : "";
  appendElement(parent, "span", { class: `key ${result.outcome}` });
  appendElement(parent, "span", { class: "outcome-name" }, formatOutcome(result.outcome) + cause);
}

export class ResultList {
  #list = getElement("list");
  #results = [];
  #selectedIndex = -1;

  // `onSelect` receives a result, and whether a held key selected it.
  constructor(onSelect) {
    this.#list.onscroll = () => this.#renderRows();
    this.#list.onclick = ({ target }) => {
      const row = target.closest("[role=option]");
      if (row) onSelect(this.#results[row.dataset.index], false);
    };
    this.#list.onkeydown = (event) => {
      if (!(event.key in KEY_OFFSETS) || event.altKey || event.metaKey) return;
      event.preventDefault();
      const index = Math.min(Math.max(this.#selectedIndex + KEY_OFFSETS[event.key], 0), this.#results.length - 1);
      if (index !== this.#selectedIndex) onSelect(this.#results[index], event.repeat);
    };
  }

  showResults(results, selectedResult) {
    const list = this.#list;
    [this.#results, this.#selectedIndex] = [results, results.indexOf(selectedResult)];
    list.hidden = !results.length;
    list.firstElementChild.style.height = `${results.length * ROW_HEIGHT_REM}rem`;
    if (this.#selectedIndex >= 0) {
      const topPx = this.#selectedIndex * this.#getRowHeightPx();
      list.scrollTop = Math.min(Math.max(list.scrollTop, topPx + this.#getRowHeightPx() - list.clientHeight), topPx);
    }
    list.setAttribute("aria-activedescendant", `result-${this.#selectedIndex}`);
    this.#renderRows();
  }

  #getRowHeightPx() {
    return ROW_HEIGHT_REM * parseFloat(getComputedStyle(document.documentElement).fontSize);
  }

  #renderRows() {
    const container = this.#list.firstElementChild;
    const firstIndex = Math.max(Math.floor(this.#list.scrollTop / this.#getRowHeightPx()) - OVERSCAN_ROW_COUNT, 0);
    container.replaceChildren();
    this.#results.slice(firstIndex, firstIndex + RENDERED_ROW_COUNT).forEach((result, offset) => {
      const index = firstIndex + offset;
      const row = appendElement(container, "div", {
        id: `result-${index}`,
        role: "option",
        title: `${result.episode.id}\n${result.agent.title}${result.replay ? "\nHas a replay" : ""}`,
        style: `top: ${index * ROW_HEIGHT_REM}rem; height: ${ROW_HEIGHT_REM}rem`,
        "data-index": index,
        "aria-selected": index === this.#selectedIndex,
        "aria-posinset": index + 1,
        "aria-setsize": this.#results.length,
      });
      const [heading, details] = [appendElement(row, "div"), appendElement(row, "div")];
      appendElement(appendElement(heading, "b"), "bdi", {}, result.episode.id);
      if (result.replay) appendElement(heading, "span", { class: "tag", role: "img", "aria-label": "has a replay" }, "\u25b6\ufe0e");
      appendAgentLabel(details, result.agent);
      appendOutcomeLabel(details, result);
    });
  }
}
