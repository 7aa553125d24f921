// The playback clock, with its slider, speed control and keyboard shortcuts.
import { getElement } from "dom";
import { formatTime } from "format";

const STEPS_WITH_SHIFT = 10;
const TIME_TOLERANCE_S = 0.01;

export class Player {
  timeS = 0;
  #stepTimesS = [0];
  #animationId = 0;
  #onTimeChange;

  // `onTimeChange` receives each time that the user or playback moves to.
  constructor(onTimeChange) {
    this.#onTimeChange = onTimeChange;
    getElement("play").onclick = () => this.#togglePlayback();
    getElement("time").oninput = ({ target }) => this.seekTo(target.valueAsNumber);
    getElement("browser").addEventListener("keydown", (event) => this.#handleKey(event));
  }

  get endS() {
    return this.#stepTimesS.at(-1);
  }

  // Spans `tracks` on one clock. `timeS` is clamped to the longest track.
  loadTracks(tracks, timeS) {
    this.#stepTimesS = [...new Set(tracks.flatMap((track) => [...track.timesS]))].sort((first, second) => first - second);
    getElement("time").max = this.endS;
    this.#showTime(timeS);
  }

  seekTo(timeS) {
    this.pausePlayback();
    this.#showTime(timeS);
    this.#onTimeChange(this.timeS);
  }

  pausePlayback() {
    cancelAnimationFrame(this.#animationId);
    this.#animationId = 0;
    getElement("play").textContent = "Play";
  }

  #showTime(timeS) {
    this.timeS = Math.min(Math.max(timeS, 0), this.endS);
    getElement("time").value = this.timeS;
    getElement("time").setAttribute("aria-valuetext", formatTime(this.timeS));
    getElement("clock").textContent = formatTime(this.timeS);
  }

  #togglePlayback() {
    if (this.#animationId) return this.pausePlayback();
    if (this.timeS > this.endS - TIME_TOLERANCE_S) this.timeS = 0;
    let previousMs = performance.now();
    const advanceClock = () => {
      const nowMs = performance.now();
      this.#showTime(this.timeS + ((nowMs - previousMs) / 1000) * getElement("speed").value);
      this.#onTimeChange(this.timeS);
      previousMs = nowMs;
      if (this.timeS < this.endS) this.#animationId = requestAnimationFrame(advanceClock);
      else this.pausePlayback();
    };
    getElement("play").textContent = "Pause";
    advanceClock();
  }

  #moveBySteps(stepCount) {
    const timesS = this.#stepTimesS;
    const index = stepCount > 0
      ? timesS.findLastIndex((timeS) => timeS <= this.timeS + TIME_TOLERANCE_S)
      : timesS.findIndex((timeS) => timeS >= this.timeS - TIME_TOLERANCE_S);
    this.seekTo(timesS[index + stepCount] ?? stepCount * Infinity);
  }

  #handleKey(event) {
    const { key, target } = event;
    if (event.altKey || event.ctrlKey || event.metaKey || getElement("detail").hidden) return;
    if (target.matches("select, [type=search]")) return;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (direction) this.#moveBySteps(direction * (event.shiftKey ? STEPS_WITH_SHIFT : 1));
    else if (key === " " && !target.matches("button, [type=checkbox]")) this.#togglePlayback();
    else return;
    event.preventDefault();
  }
}
